#pragma once

#include <fmt/format.h>

#include <array>
#include <string>
#include <vector>

#include "common/spec/adapters.h"
#include "common/spec/data_parts.h"
#include "common/spec/methods.h"
#include "common/spec/rollouts.h"
#include "common/spec/uses.h"
#include "hone/v1/job.pb.h"

namespace hone::spec {

// The keys that name files or folders, and so the first part of the paths in `Job.inputs`.
inline constexpr const char* kModelKey = "model_name_or_path";
inline constexpr const char* kAdapterKey = "adapter_name_or_path";
inline constexpr const char* kTowerKey = "vision_tower";
inline constexpr const char* kTeacherKey = "teacher_model_name_or_path";
inline constexpr const char* kRewardModelKey = "reward_model_name_or_path";
inline constexpr const char* kConnectorKey = "pretrain_mm_mlp_adapter";
inline constexpr std::array kModelKeys = {kModelKey,   kTowerKey,       kAdapterKey,
                                          kTeacherKey, kRewardModelKey, kConnectorKey};
// A list of models, each of which has a folder under it by its number.
inline constexpr const char* kTowersKey = "vision_tower_aux_list";
inline std::string tower_key(std::size_t number) {
  return fmt::format("{}/{}", kTowersKey, number);
}
inline constexpr const char* kImagesKey = "image_folder";
inline constexpr const char* kResumeKey = "resume_from_checkpoint";

// Checks a job, refusing with all its problems at once, and gives each setting one spelling: after
// this, `dtype` alone decides the precision, a data file is set only if its phase is on, and every
// strategy is set. Returns notices about settings that do nothing. Resolving again changes nothing.
std::vector<std::string> resolve(v1::Job& job);

// The rest are for a job that has been resolved.
bool tracks_best(const v1::JobSpec& spec);
bool reports_to(const v1::JobSpec& spec, const std::string& tracker);
bool tries(const v1::JobSpec& spec, const std::string& experiment);
// Each of kModelKeys that is set, and each `tower_key`, with its value.
std::vector<std::pair<std::string, std::string>> named_models(const v1::JobSpec& spec);
void rename_model(v1::JobSpec& spec, const std::string& key, const std::string& name);
// The key of an input by its path: its first part, or a `tower_key`.
std::string key_of_input(const std::string& path);
bool has_input(const v1::Job& job, const std::string& key);

// The steps that a key such as `logging_steps` stands for; under 1 it is a share of `total_steps`.
std::int64_t steps_of(double value, std::int64_t total_steps);

}  // namespace hone::spec
