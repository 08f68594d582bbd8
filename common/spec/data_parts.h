// Where a job's training, validation and test rows come from.
#pragma once

#include <string>
#include <vector>

#include "common/base/error.h"
#include "hone/v1/job_spec.pb.h"

namespace hone::spec {

inline constexpr const char* kTrainKey = "train_file";
inline constexpr const char* kValidationKey = "validation_file";
inline constexpr const char* kTestKey = "test_file";
inline constexpr const char* kDatasetKey = "dataset_name";

struct DataPart {
  enum class Source { kFiles, kDataset, kHeldOut };

  // One of the first three keys, whatever the source.
  std::string key;
  Source source;
  // The files as the user gave them, one a line, or else the data set.
  std::string name;
  // 0 for all.
  std::int64_t max_rows;
  bool packed;
};

// The share of `resolve` that concerns these.
void resolve_data_parts(v1::JobSpec& spec, Problems& problems, std::vector<std::string>& notices);

// The rest are for a job that has been resolved. The training rows come first.
std::vector<DataPart> data_parts(const v1::JobSpec& spec);
bool has_part(const v1::JobSpec& spec, const std::string& key);
inline bool trains(const v1::JobSpec& spec) { return has_part(spec, kTrainKey); }
inline std::uint64_t data_seed(const v1::JobSpec& spec) {
  return spec.has_data_seed() ? spec.data_seed() : spec.seed();
}

}  // namespace hone::spec
