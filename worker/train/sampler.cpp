#include "worker/train/sampler.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "common/spec/data_parts.h"
#include "worker/ops/random.h"

namespace hone::train {
namespace {

using data::ExampleView;

// Sorts runs of up to 50 steps by length. The longest example of all goes first, so that a step
// that does not fit fails at once.
void group_by_length(std::vector<ExampleView>& order, std::int64_t per_step) {
  const std::int64_t size = std::ssize(order);
  const std::int64_t run = std::clamp<std::int64_t>(size / (4 * per_step), 1, 50) * per_step;
  for (std::int64_t first = 0; first < size; first += run) {
    std::ranges::stable_sort(std::span(order).subspan(first, std::min(run, size - first)),
                             std::greater(), &ExampleView::size);
  }
  std::iter_swap(order.begin(), std::ranges::max_element(order, {}, &ExampleView::size));
}

}  // namespace

std::span<const ExampleView> Sampler::examples_of(std::int64_t step) {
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

  const std::uint64_t seed = spec::data_seed(spec);
  const at::Tensor shuffled =
      at::randperm(std::ssize(examples_), ops::generator_for(seed + epoch), at::kLong);
  const auto* index = shuffled.const_data_ptr<std::int64_t>();
  for (ExampleView& example : order_) example = examples_[*index++];
  if (spec.train_sampling_strategy() == "group_by_length") {
    group_by_length(order_, job_.summary().examples_per_step());
  }
}

}  // namespace hone::train
