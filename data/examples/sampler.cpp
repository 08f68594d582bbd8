#include "data/examples/sampler.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "common/spec/data_parts.h"

namespace hone::data {
namespace {

// Sorts runs of up to 50 steps by length. The longest example of all goes first, so that a step
// that does not fit fails at once.
void group_by_length(std::vector<Example>& order, std::int64_t per_step) {
  const std::int64_t size = std::ssize(order);
  const std::int64_t run = std::clamp<std::int64_t>(size / (4 * per_step), 1, 50) * per_step;
  for (std::int64_t first = 0; first < size; first += run) {
    std::ranges::stable_sort(std::span(order).subspan(first, std::min(run, size - first)),
                             std::greater(), &Example::size);
  }
  std::iter_swap(order.begin(), std::ranges::max_element(order, {}, &Example::size));
}

std::vector<Examples> fill_greedily(Examples examples, std::int64_t limit) {
  std::vector<Examples> passes;
  while (!examples.empty()) {
    std::size_t count = 1;
    std::int64_t tokens = examples.front().size();
    for (; count < examples.size() && tokens + examples[count].size() <= limit; ++count) {
      tokens += examples[count].size();
    }
    passes.push_back(examples.first(count));
    examples = examples.subspan(count);
  }
  return passes;
}

}  // namespace

std::vector<Examples> split_into_passes(Examples examples, std::int64_t limit) {
  const std::size_t fewest = fill_greedily(examples, limit).size();
  // The lowest limit that needs no more passes also has the lowest peak of memory.
  for (std::int64_t too_low = 0; fewest > 1 && limit - too_low > 1;) {
    const std::int64_t middle = std::midpoint(too_low, limit);
    (fill_greedily(examples, middle).size() == fewest ? limit : too_low) = middle;
  }
  return fill_greedily(examples, limit);
}

std::vector<RankShare> split_by_rank(Examples examples, std::size_t ranks) {
  std::vector longest_first(examples.begin(), examples.end());
  std::ranges::stable_sort(longest_first, std::greater(), &Example::size);
  std::vector<RankShare> shares(ranks);
  std::vector<std::int64_t> tokens(ranks);
  for (const Example& example : longest_first) {
    const auto fewest = std::ranges::min_element(tokens);
    *fewest += example.size();
    shares[fewest - tokens.begin()].push_back(example);
  }
  for (RankShare& share : shares) std::ranges::stable_sort(share, {}, &Example::index);
  return shares;
}

Examples Sampler::examples_of(std::int64_t step) {
  const v1::Summary& plan = job_.summary();
  const std::int64_t epoch = (step - 1) / plan.steps_per_epoch();
  if (epoch != epoch_) arrange(epoch);
  const std::int64_t first = (step - 1) % plan.steps_per_epoch() * plan.examples_per_step();
  return std::span(order_).subspan(
      first, std::min(plan.examples_per_step(), plan.train_examples() - first));
}

void Sampler::arrange(std::int64_t epoch) {
  const v1::JobSpec& spec = job_.spec();
  epoch_ = epoch;
  order_.assign(examples_.begin(), examples_.end());
  if (spec.train_sampling_strategy() == "sequential") return;

  // The draws of torch.randperm.
  std::mt19937 random(static_cast<std::uint32_t>(spec::data_seed(spec) + epoch));
  for (std::size_t next = 0; next + 1 < order_.size(); ++next)
    std::swap(order_[next], order_[next + random() % (order_.size() - next)]);
  if (spec.train_sampling_strategy() == "group_by_length") {
    group_by_length(order_, job_.summary().examples_per_step());
  }
}

}  // namespace hone::data
