#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace hone::train {

// An operator on a CPU, or a kernel on a card. Times are in seconds.
struct Activity {
  std::string name;
  // Activities of one thread or stream may lie within each other.
  std::uint64_t lane;
  double start;
  double duration;
};

struct ProfileTable {
  // A few lines, by kind of work, with the time in which nothing ran.
  std::string by_kind;
  // The costliest activities.
  std::string by_name;
};

// Where `seconds` went, for a step. Each activity counts without those that lie within it.
ProfileTable tabulate(std::vector<Activity> activities, double seconds, std::int64_t steps);

}  // namespace hone::train
