#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/json.h"
#include "hone/v1/job_spec.pb.h"
#include "shapes/model_config.h"

namespace hone::adapters {

// The part of PEFT's LoraConfig that Hone implements.
struct LoraConfig {
  std::int64_t rank = 0;
  double alpha = 0;
  double dropout = 0;
  bool rank_stabilised = false;
  // The ends of module paths, or `all-linear`.
  std::vector<std::string> targets;
  // In place of `targets`: a regular expression for whole paths.
  std::optional<std::string> pattern;
  std::vector<std::string> modules_to_save;

  static LoraConfig from_spec(const v1::JobSpec& spec, const shapes::ModelConfig& model);
  // Refuses, by name, any other setting of PEFT's that changes the mathematics.
  static LoraConfig from_peft(const Json& json);
  // `commit` is empty unless the base is on the Hub.
  Json to_peft(const std::string& base, const std::string& commit, bool transposed_weights) const;

  double scale() const;
};

}  // namespace hone::adapters
