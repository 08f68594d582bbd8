#include "data/examples/sampler.h"

#include <algorithm>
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

}  // namespace

Examples Sampler::examples_of(std::int64_t step) {
  const v1::Summary& plan = job_.summary();
  const std::int64_t epoch = (step - 1) / plan.steps_per_epoch();
  if (epoch != epoch_) arrange(epoch);
  const std::int64_t first = (step - 1) % plan.steps_per_epoch() / rounds_.steps() * per_round();
  return std::span(order_).subspan(first, std::min(per_round(), plan.train_examples() - first));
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
    group_by_length(order_, per_round());
  }
}

}  // namespace hone::data
