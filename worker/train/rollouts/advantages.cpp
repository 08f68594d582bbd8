#include "worker/train/rollouts/advantages.h"

#include <cmath>
#include <numeric>
#include <span>

#include "common/spec/keys.h"

namespace hone::train {
namespace {

// Of those that are not NaN.
struct Spread {
  double mean = NAN;
  double deviation = NAN;
  bool is_flat = true;

  explicit Spread(std::span<const double> all) {
    std::vector<double> values;
    std::ranges::copy_if(all, std::back_inserter(values),
                         [](double value) { return !std::isnan(value); });
    if (values.empty()) return;
    const auto count = static_cast<double>(values.size());
    is_flat = std::ranges::min(values) == std::ranges::max(values);
    mean = is_flat ? values.front() : std::accumulate(values.begin(), values.end(), 0.0) / count;
    double squares = 0;
    for (const double value : values) squares += (value - mean) * (value - mean);
    deviation = is_flat ? 0 : std::sqrt(squares / (count - 1));
  }
};

}  // namespace

Advantages find_advantages(const v1::JobSpec& spec, const std::vector<RewardColumn>& columns,
                           std::size_t group_size) {
  constexpr double kLeastDeviation = 1e-4;
  std::vector<double> weights = spec::numbers_in(spec.reward_weights(), "reward_weights");
  weights.resize(columns.size(), 1);
  Advantages found{.rewards = std::vector<double>(columns.front().values.size(), NAN)};
  for (auto weight = weights.begin(); const auto& [name, values] : columns) {
    for (std::size_t at = 0; at < values.size(); ++at) {
      double& sum = found.rewards[at];
      if (!std::isnan(values[at])) sum = (std::isnan(sum) ? 0 : sum) + *weight * values[at];
    }
    const Spread own(values);
    found.metrics["rewards/" + name + "/mean"] = own.mean;
    found.metrics["rewards/" + name + "/std"] = own.deviation;
    ++weight;
  }

  const Spread whole(found.rewards);
  double flat_answers = 0;
  for (std::size_t first = 0; first < found.rewards.size(); first += group_size) {
    const std::span rewards = std::span(found.rewards).subspan(first, group_size);
    const Spread group(rewards);
    const Spread& yardstick = spec.scale_rewards() == "batch" ? whole : group;
    const double scale = spec.scale_rewards() == "none" ? 1 : yardstick.deviation + kLeastDeviation;
    for (const double reward : rewards)
      found.values.push_back(std::isnan(reward) ? 0 : (reward - group.mean) / scale);
    if (yardstick.is_flat) flat_answers += static_cast<double>(group_size);
    found.has_signal |= !group.is_flat;
  }
  found.metrics["reward"] = whole.mean;
  found.metrics["reward_std"] = whole.deviation;
  found.metrics["frac_reward_zero_std"] = flat_answers / static_cast<double>(found.rewards.size());
  std::erase_if(found.metrics, [](const auto& entry) { return std::isnan(entry.second); });
  return found;
}

}  // namespace hone::train
