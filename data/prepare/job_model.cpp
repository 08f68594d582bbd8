#include "data/prepare/job_model.h"

#include "arch/families/families.h"
#include "common/formats/model_folder.h"
#include "common/spec/resolve.h"
#include "data/chat/text_files.h"
#include "data/prepare/new_tokens.h"
#include "data/tokenizers/tokenizer.h"

namespace hone::data {
namespace {

fs::path head_config_path(const Task& task) { return prepared_folder(task) / kHeadConfigFile; }

// It is there if the job runs towers that are optional.
fs::path towers_mark(const Task& task) { return prepared_folder(task) / "runs_towers"; }

// The tokenizer pads, so its token counts before the config's.
void settle_padding(arch::Architecture& model, const fs::path& text_files) {
  if (!model.is_causal() || !has_tokenizer(text_files)) return;
  const Tokenizer tokenizer(read_tokenizer(text_files, model.tokenizer));
  const auto& named = tokenizer.definition().named_tokens;
  const auto found = named.find(named.contains("pad_token") ? "pad_token" : "eos_token");
  if (found == named.end()) return;
  model.score_head->pad_token = tokenizer.id_of(found->second);
  if (found->first != "pad_token")
    edit_json(text_files / "tokenizer_config.json", {{"pad_token", found->second}});
}

}  // namespace

arch::Architecture read_job_model(const Task& task) {
  std::optional<Json> head_config;
  if (spec::learns_scores(task.job().spec()))
    head_config = read_optional_json(head_config_path(task));
  arch::Architecture model = arch::read_architecture(
      model_description(task), find_input(task, spec::kAdapterKey), head_config);
  if (const auto tokens = read_new_tokens(task)) model.take(*tokens);
  if (!fs::exists(towers_mark(task))) model.carry_towers();
  return model;
}

void set_runs_towers(const Task& task, bool runs) {
  runs ? write_file(towers_mark(task), "yes\n") : static_cast<void>(fs::remove(towers_mark(task)));
}

void settle_head(const Task& task, const DataReport& report, const fs::path& text_files) {
  arch::Architecture model = read_job_model(task);
  arch::ScoreHead& head = *model.score_head;
  const arch::ScoreHead found = head;
  head.labels.assign(report.classes().begin(), report.classes().end());
  if (head.labels.empty()) head.labels = {"LABEL_0"};
  if (!found.suits(head.labels) && find_input(task, spec::kAdapterKey))
    refuse(
        "the adapter's head is for other labels than these rows have; merge it, and train a new "
        "one");
  settle_padding(model, text_files);
  Json config = head.settings();
  config["problem_type"] =
      report.problem_type().empty() ? arch::kProblemTypes.front() : report.problem_type();
  write_json(head_config_path(task), config);
}

}  // namespace hone::data
