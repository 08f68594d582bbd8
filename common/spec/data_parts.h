// Where a job's training, validation and test rows come from.
#pragma once

#include <string>
#include <vector>

#include "common/base/error.h"
#include "common/spec/sources.h"
#include "hone/v1/job_spec.pb.h"

namespace hone::spec {

inline constexpr const char* kTrainKey = "train_file";
inline constexpr const char* kValidationKey = "validation_file";
inline constexpr const char* kTestKey = "test_file";
inline constexpr const char* kDatasetKey = "dataset_name";

struct DataPart {
  // One of the first three keys, whatever the source, or `validation_sets.NAME`.
  std::string key;
  // What the names of its metrics begin with, such as `eval_`; empty for the training rows.
  std::string prefix;
  // None for rows that are held out of training.
  std::vector<Source> sources;
  // For messages: the files as the user gave them, one a line, or else the data set.
  std::string name;
  // 0 for all.
  std::int64_t max_rows;
  bool packed;
};

// The share of `resolve` that concerns these.
void resolve_data_parts(v1::JobSpec& spec, Problems& problems, std::vector<std::string>& notices);

// The rest are for a job that has been resolved. The training rows come first.
std::vector<DataPart> data_parts(const v1::JobSpec& spec);
std::vector<DataPart> validation_parts(const v1::JobSpec& spec);
// Those of all parts, each key once.
std::vector<Source> data_sources(const v1::JobSpec& spec);
bool trains(const v1::JobSpec& spec);
bool validates(const v1::JobSpec& spec);
bool predicts(const v1::JobSpec& spec);
// Whether some of the training rows are the validation rows.
bool holds_out(const v1::JobSpec& spec);
inline std::uint64_t data_seed(const v1::JobSpec& spec) {
  return spec.has_data_seed() ? spec.data_seed() : spec.seed();
}

}  // namespace hone::spec
