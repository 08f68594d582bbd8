#include "common/spec/data_parts.h"

#include <algorithm>

namespace hone::spec {
namespace {

using v1::JobSpec;
using Source = DataPart::Source;

bool asks_for_evaluation(const JobSpec& s) {
  return (s.has_eval_strategy() ? s.eval_strategy() != "no" : s.has_eval_steps()) ||
         s.eval_on_start();
}

void resolve_validation(JobSpec& s, Problems& problems, std::vector<std::string>& notices) {
  const bool turned_off = s.has_do_eval() && !s.do_eval();
  if (turned_off) s.clear_validation_file();
  const bool has_rows =
      s.has_validation_file() || (s.has_dataset_name() && s.has_dataset_test_split());
  if (s.validation_split_percentage() > 0 && (turned_off || has_rows)) {
    notices.push_back(fmt::format("validation_split_percentage has no effect: {}",
                                  turned_off ? "do_eval is false" : "the job has validation rows"));
    s.clear_validation_split_percentage();
  }
  if (s.validation_split_percentage() > 0 && !trains(s)) {
    problems.add("validation_split_percentage needs rows to train on");
  }
  if (s.has_validation_file() && s.has_dataset_test_split()) {
    problems.add("give validation_file or dataset_test_split, not both");
  }
  if (turned_off || has_part(s, kValidationKey)) return;

  const bool wanted = s.do_eval() || asks_for_evaluation(s);
  if (s.has_dataset_name()) {
    if (wanted || has_rows) s.set_do_eval(true);
  } else if (wanted) {
    problems.add(
        "{}, but validation_file is missing; validation_split_percentage holds rows out instead",
        s.do_eval() ? "do_eval is true" : "evaluation is asked for");
  }
}

void resolve_packing(JobSpec& s, Problems& problems) {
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
}

}  // namespace

void resolve_data_parts(JobSpec& spec, Problems& problems, std::vector<std::string>& notices) {
  if (spec.has_do_train() && !spec.do_train()) spec.clear_train_file();
  if (spec.has_do_predict() && !spec.do_predict()) spec.clear_test_file();
  if (spec.do_train() && !trains(spec)) problems.add("do_train is true, but train_file is missing");
  if (spec.do_predict() && !has_part(spec, kTestKey)) {
    problems.add("do_predict is true, but test_file is missing");
  }
  if (spec.has_train_file() && spec.has_dataset_name()) {
    problems.add("give train_file or dataset_name, not both");
  }
  resolve_validation(spec, problems, notices);
  resolve_packing(spec, problems);

  const std::vector<DataPart> parts = data_parts(spec);
  if (parts.empty()) problems.add("there is nothing to do: give a train_file or a dataset_name");
  const bool names_dataset = spec.has_dataset_name() || spec.has_dataset_config_name() ||
                             spec.has_dataset_revision() || spec.has_dataset_train_split() ||
                             spec.has_dataset_test_split();
  if (names_dataset && std::ranges::count(parts, Source::kDataset, &DataPart::source) == 0) {
    notices.emplace_back("the keys of a data set have no effect: all rows come from files");
    spec.clear_dataset_name();
  }
}

std::vector<DataPart> data_parts(const JobSpec& spec) {
  std::vector<DataPart> parts;
  const bool packs_evaluation = spec.has_eval_packing() ? spec.eval_packing() : spec.packing();
  const auto add = [&](const std::string& key, const std::string& files, bool is_on,
                       std::int64_t max_rows) {
    const bool packed = key == kTrainKey ? spec.packing() : packs_evaluation;
    if (!files.empty()) {
      parts.push_back({key, Source::kFiles, files, max_rows, packed});
    } else if (key == kValidationKey && spec.validation_split_percentage() > 0) {
      parts.push_back({key, Source::kHeldOut, "the held-out rows", max_rows, packed});
    } else if (is_on && spec.has_dataset_name()) {
      parts.push_back({key, Source::kDataset, spec.dataset_name(), max_rows, packed});
    }
  };
  add(kTrainKey, spec.train_file(), !spec.has_do_train() || spec.do_train(),
      spec.max_train_samples());
  add(kValidationKey, spec.validation_file(), spec.do_eval(), spec.max_eval_samples());
  add(kTestKey, spec.test_file(), spec.do_predict(), spec.max_predict_samples());
  return parts;
}

bool has_part(const JobSpec& spec, const std::string& key) {
  return std::ranges::count(data_parts(spec), key, &DataPart::key) > 0;
}

}  // namespace hone::spec
