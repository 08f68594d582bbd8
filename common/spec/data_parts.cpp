#include "common/spec/data_parts.h"

#include <algorithm>
#include <cmath>

#include "common/base/pattern.h"

namespace hone::spec {
namespace {

using v1::JobSpec;

constexpr std::size_t kMostSources = 256;

Json entries_of(const std::string& text, const char* key) {
  Json entries = parse_json(text, key);
  if (entries.size() > kMostSources) refuse("{} may have {} entries", key, kMostSources);
  return entries;
}

std::vector<Source> mixture_of(const JobSpec& spec) {
  const Json entries = entries_of(spec.datasets(), "datasets");
  std::vector<Source> sources;
  for (const Json& entry : entries.is_array() ? entries : Json::array({entries}))
    sources.push_back(parse_source(entry, fmt::format("datasets.{}", sources.size())));
  if (sources.empty()) refuse("datasets is empty");
  const auto with_fraction =
      std::ranges::count_if(sources, [](const Source& one) { return one.fraction.has_value(); });
  if (with_fraction > 0 &&
      (with_fraction < std::ssize(sources) ||
       std::ranges::any_of(sources, [](const Source& one) { return one.weight.has_value(); })))
    refuse("datasets: give every entry a fraction, or else give weights");
  if (std::ranges::all_of(sources,
                          [](const Source& one) { return one.fraction == 0 || one.weight == 0; }))
    refuse("datasets: every share is 0");
  return sources;
}

std::vector<std::pair<std::string, Source>> named_sets_of(const JobSpec& spec) {
  static const Pattern kName(R"([\w-]{1,64})", "a name");
  std::vector<std::pair<std::string, Source>> sets;
  if (!spec.has_validation_sets()) return sets;
  const Json entries = entries_of(spec.validation_sets(), "validation_sets");
  for (const auto& [name, entry] : entries.items()) {
    if (!kName.matches(name))
      refuse("validation_sets: a name has up to 64 letters, digits, `_` and `-`; got {:?}", name);
    const Source& source =
        sets.emplace_back(name, parse_source(entry, "validation_sets." + name)).second;
    if (source.fraction || source.weight)
      refuse("{}: only datasets take a fraction or a weight", source.key);
  }
  return sets;
}

Source dataset_of(const JobSpec& spec, const std::string& split, const char* key) {
  return {.key = kDatasetKey,
          .path = spec.dataset_name(),
          .slices = split.empty() ? std::vector<Slice>(1) : parse_slices(split, key),
          .revision = spec.dataset_revision(),
          .config = spec.dataset_config_name()};
}

// What cannot be read is taken out or replaced, so that the other checks can go on.
void check_sources(JobSpec& s, Problems& problems) {
  const auto holds = [&](const auto& check) {
    const std::size_t before = problems.count();
    problems.collect(check);
    return problems.count() == before;
  };
  if (s.has_datasets() && !holds([&] { mixture_of(s); })) s.set_datasets(R"(["rows.json"])");
  if (!Json::accept(s.validation_sets()) || !holds([&] { named_sets_of(s); }) ||
      named_sets_of(s).empty())
    s.clear_validation_sets();
  if (!holds([&] { dataset_of(s, s.dataset_train_split(), "dataset_train_split"); }))
    s.clear_dataset_train_split();
  if (!holds([&] { dataset_of(s, s.dataset_test_split(), "dataset_test_split"); }))
    s.clear_dataset_test_split();
}

bool asks_for_evaluation(const JobSpec& s) {
  return (s.has_eval_strategy() ? s.eval_strategy() != "no" : s.has_eval_steps()) ||
         s.eval_on_start();
}

void resolve_hold_out(JobSpec& s, const char* obstacle, Problems& problems,
                      std::vector<std::string>& notices) {
  const char* key = s.test_split_size() > 0 ? "test_split_size" : "validation_split_percentage";
  if (s.test_split_size() > 0 && s.validation_split_percentage() > 0)
    problems.add("give test_split_size or validation_split_percentage, not both");
  if (s.test_split_size() > 1 && s.test_split_size() != std::trunc(s.test_split_size()))
    problems.add("test_split_size must be a fraction under 1, or a whole number of rows");
  if (holds_out(s) && obstacle) {
    notices.push_back(fmt::format("{} has no effect: {}", key, obstacle));
    s.clear_validation_split_percentage();
    s.clear_test_split_size();
  }
  if (holds_out(s) && !trains(s)) problems.add("{} needs rows to train on", key);
}

void resolve_validation(JobSpec& s, Problems& problems, std::vector<std::string>& notices) {
  const bool turned_off = s.has_do_eval() && !s.do_eval();
  if (turned_off) {
    s.clear_validation_file();
    s.clear_validation_sets();
  }
  const bool has_split = s.has_dataset_name() && s.has_dataset_test_split();
  resolve_hold_out(s,
                   turned_off                             ? "do_eval is false"
                   : s.has_validation_file() || has_split ? "the job has validation rows"
                                                          : nullptr,
                   problems, notices);
  if (s.has_validation_file() && s.has_dataset_test_split()) {
    problems.add("give validation_file or dataset_test_split, not both");
  }
  if (!turned_off && has_split) s.set_do_eval(true);
  if (turned_off || validates(s) || !(s.do_eval() || asks_for_evaluation(s))) return;
  if (s.has_dataset_name()) return s.set_do_eval(true);
  problems.add(
      "{}, but validation_file is missing; validation_split_percentage holds rows out instead",
      s.do_eval() ? "do_eval is true" : "evaluation is asked for");
}

void resolve_packing(JobSpec& s, Problems& problems, std::vector<std::string>& notices) {
  if (s.has_block_size()) {
    if (s.has_packing() && !s.packing())
      problems.add("block_size means packing, but packing is false");
    if (s.has_max_length() && s.max_length() != s.block_size()) {
      problems.add("block_size and max_length differ; give one of them");
    }
    s.set_packing(true);
    s.set_max_length(s.block_size());
    s.clear_block_size();
  }
  if (s.keep_linebreaks() && !s.packing())
    problems.add("keep_linebreaks needs packing or block_size");
  if (s.has_packing_strategy() && !s.packing() && !s.eval_packing()) {
    notices.emplace_back("packing_strategy has no effect: packing is false");
    s.clear_packing_strategy();
  }
}

}  // namespace

void resolve_data_parts(JobSpec& spec, Problems& problems, std::vector<std::string>& notices) {
  if (spec.has_do_train() && !spec.do_train()) {
    spec.clear_train_file();
    spec.clear_datasets();
  }
  if (spec.has_do_predict() && !spec.do_predict()) spec.clear_test_file();
  check_sources(spec, problems);
  if (spec.do_train() && !trains(spec)) problems.add("do_train is true, but train_file is missing");
  if (spec.do_predict() && !predicts(spec)) {
    problems.add("do_predict is true, but test_file is missing");
  }
  if (spec.has_train_file() && spec.has_dataset_name()) {
    problems.add("give train_file or dataset_name, not both");
  }
  if (spec.has_datasets() && (spec.has_train_file() || spec.has_dataset_name()))
    problems.add("datasets takes the place of train_file and dataset_name; give one of them");
  resolve_validation(spec, problems, notices);
  resolve_packing(spec, problems, notices);

  if (data_parts(spec).empty())
    problems.add("there is nothing to do: give a train_file or a dataset_name");
  const bool names_dataset = spec.has_dataset_name() || spec.has_dataset_config_name() ||
                             spec.has_dataset_revision() || spec.has_dataset_train_split() ||
                             spec.has_dataset_test_split();
  if (names_dataset && std::ranges::count(data_sources(spec), kDatasetKey, &Source::key) == 0) {
    notices.push_back(fmt::format(
        "the keys of a data set have no effect: {}",
        spec.has_datasets() ? "each entry of datasets has its own" : "all rows come from files"));
    spec.clear_dataset_name();
  }
}

std::vector<DataPart> data_parts(const JobSpec& spec) {
  std::vector<DataPart> parts;
  const bool packs_evaluation = spec.has_eval_packing() ? spec.eval_packing() : spec.packing();
  const auto add = [&](const std::string& key, const std::string& prefix,
                       const std::vector<Source>& sources, std::int64_t max_rows) {
    parts.push_back({key, prefix, sources,
                     sources.empty()       ? "the held-out rows"
                     : sources.size() == 1 ? sources.front().path
                                           : "datasets",
                     max_rows, key == kTrainKey ? spec.packing() : packs_evaluation});
  };
  const auto files_or_split = [&](const char* key, const std::string& files,
                                  const std::string& split) -> std::vector<Source> {
    return {files.empty() ? dataset_of(spec, split, key) : Source{key, files, true}};
  };
  if (trains(spec))
    add(kTrainKey, "",
        spec.has_datasets()
            ? mixture_of(spec)
            : files_or_split(kTrainKey, spec.train_file(), spec.dataset_train_split()),
        spec.max_train_samples());
  const bool has_split = spec.has_dataset_name() && spec.do_eval() &&
                         (spec.has_dataset_test_split() || !spec.has_validation_sets());
  if (holds_out(spec)) {
    add(kValidationKey, "eval_", {}, spec.max_eval_samples());
  } else if (spec.has_validation_file() || has_split) {
    add(kValidationKey, "eval_",
        files_or_split(kValidationKey, spec.validation_file(), spec.dataset_test_split()),
        spec.max_eval_samples());
  }
  for (const auto& [name, source] : named_sets_of(spec))
    add(source.key, fmt::format("eval_{}_", name), {source}, spec.max_eval_samples());
  if (predicts(spec))
    add(kTestKey, "predict_", files_or_split(kTestKey, spec.test_file(), "test"),
        spec.max_predict_samples());
  return parts;
}

std::vector<DataPart> validation_parts(const JobSpec& spec) {
  std::vector<DataPart> parts = data_parts(spec);
  std::erase_if(parts, [](const DataPart& part) { return !part.prefix.starts_with("eval_"); });
  return parts;
}

std::vector<Source> data_sources(const JobSpec& spec) {
  std::vector<Source> sources;
  for (const DataPart& part : data_parts(spec)) {
    for (const Source& source : part.sources) {
      if (std::ranges::count(sources, source.key, &Source::key) == 0) sources.push_back(source);
    }
  }
  return sources;
}

bool trains(const JobSpec& spec) {
  return spec.has_train_file() || spec.has_datasets() ||
         (spec.has_dataset_name() && (!spec.has_do_train() || spec.do_train()));
}

bool validates(const JobSpec& spec) {
  return spec.has_validation_file() || spec.has_validation_sets() || holds_out(spec) ||
         (spec.has_dataset_name() && spec.do_eval());
}

bool predicts(const JobSpec& spec) {
  return spec.has_test_file() || (spec.has_dataset_name() && spec.do_predict());
}

bool holds_out(const JobSpec& spec) {
  return spec.validation_split_percentage() > 0 || spec.test_split_size() > 0;
}

}  // namespace hone::spec
