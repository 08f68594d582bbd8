// From the rewards of some answers to what GRPO learns and logs.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "hone/v1/job_spec.pb.h"

namespace hone::train {

// One source's reward for each answer, or NaN where it does not apply.
struct RewardColumn {
  std::string name;
  std::vector<double> values;
};

struct Advantages {
  // The weighted sums. An answer to which nothing applies has NaN, and an advantage of 0.
  std::vector<double> rewards;
  std::vector<double> values;
  // Under TRL's names. Those that would be NaN are left out.
  std::map<std::string, double> metrics;
  // Whether the rewards of any group differ.
  bool has_signal = false;
};

// A group's answers follow each other.
Advantages find_advantages(const v1::JobSpec& spec, const std::vector<RewardColumn>& columns,
                           std::size_t group_size);

}  // namespace hone::train
