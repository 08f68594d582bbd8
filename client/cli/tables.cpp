// `hone tables`: the facts about keys and files that client/python/generate.py hands to the Python
// client, so that both clients read a job alike.
#include "client/cli/commands.h"
#include "client/push.h"
#include "client/sweep.h"
#include "common/formats/data_format.h"
#include "common/formats/model_folder.h"
#include "common/spec/foreign_keys.h"
#include "common/spec/resolve.h"
#include "common/spec/sources.h"

namespace hone::cli {

void print_tables(const Options& /*options*/) {
  Json foreign = Json::array();
  for (const spec::ForeignKeys& keys : spec::foreign_keys())
    foreign.push_back({{"names", keys.names},
                       {"refused", keys.refused},
                       {"reason", keys.reason},
                       {"harmless", keys.harmless}});
  const Json tables = {
      {"data_endings", data_endings()},       {"data_formats", kDataFormats},
      {"beside_rows", kBesideRows},           {"unreadable_rows", kUnreadableRows},
      {"saved_state", kSavedState},           {"saved_info", kSavedInfo},
      {"saved_splits", kSavedSplits},         {"dataset_card", kDatasetCard},
      {"builders", spec::builder_names()},    {"model_keys", spec::kModelKeys},
      {"text_files", fixed_text_files()},     {"config_files", kConfigFiles},
      {"templates_folder", kTemplatesFolder}, {"weight_ending", kWeightEnding},
      {"figure_files", kFigureFiles},         {"published_beside", client::kPublishedBeside},
      {"most_runs", client::kMostRuns},       {"foreign_keys", foreign},
      {"synonyms", spec::synonyms()},         {"ways_instead", spec::ways_instead()}};
  fmt::print("{}\n", tables.dump(1));
}

}  // namespace hone::cli
