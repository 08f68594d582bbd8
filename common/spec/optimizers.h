// What is known of an optimizer without running it: its names, its settings and the size of its
// state.
#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "common/base/error.h"
#include "hone/v1/job_spec.pb.h"

namespace hone::spec {

// Its type says what may be given: a switch, a count from 1, a number from 0, or the first of some
// choices.
using OptimizerArgument = std::variant<bool, int, double, std::vector<std::string>>;

struct OptimizerKind {
  // What it keeps for each value. Those that keep two read the `adam_*` keys.
  enum class State { kTwoFloats, kTwoBytes, kFactors, kMomentum };

  std::string id;
  // Trainer's.
  std::vector<std::string> names;
  State state;
  // What `optim_args` may set, with the defaults.
  std::map<std::string, OptimizerArgument> arguments = {};
};

// Smaller tensors keep 32-bit state under an 8-bit optimizer.
inline constexpr std::int64_t kLeastFor8Bits = 4096;

// A job's optimizer, with its `optim_args`. Refuses what is wrong with them.
class OptimizerChoice {
 public:
  explicit OptimizerChoice(const v1::JobSpec& spec);

  const OptimizerKind& kind() const { return kind_; }
  template <class T>
  T get(const std::string& argument) const {
    return std::get<T>(kind_.arguments.at(argument));
  }

  // Whether it is one of GaLore's; and whether it projects the gradient of this linear layer.
  bool projects() const { return kind_.arguments.contains("proj_type"); }
  bool projects(const std::string& module) const;
  // Which sides of such a gradient are cut down to the rank.
  struct Sides {
    bool rows;
    bool columns;
  };
  Sides projected_sides(std::int64_t rows, std::int64_t columns) const;

 private:
  OptimizerKind kind_;
  std::vector<std::string> targets_;
};

// Whether one entry of `optim_target_modules` names the module.
bool names_module(const std::string& target, const std::string& module);

// The share of `resolve` that concerns it.
void resolve_optimizer(v1::JobSpec& spec, Problems& problems, std::vector<std::string>& notices);

}  // namespace hone::spec
