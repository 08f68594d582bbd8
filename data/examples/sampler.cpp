#include "data/examples/sampler.h"

#include <algorithm>
#include <random>

#include "common/spec/data_parts.h"

namespace hone::data {
namespace {

// The draws of torch.randperm.
template <class Item>
void shuffle(std::vector<Item>& items, std::mt19937& random) {
  for (std::size_t next = 0; next + 1 < items.size(); ++next)
    std::swap(items[next], items[next + random() % (items.size() - next)]);
}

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

// Each step has images in all of its examples or in none, but for the last steps, which take what
// is left over of both kinds.
void group_by_modality(std::vector<Example>& order, std::int64_t per_step, std::mt19937& random) {
  std::array<std::vector<Example>, 2> kinds;
  for (const Example& example : order)
    kinds[std::ranges::any_of(example.ids, is_image_id) ? 0 : 1].push_back(example);
  if (kinds[0].empty() || kinds[1].empty()) return group_by_length(order, per_step);
  std::vector<Examples> steps;
  std::vector<Example> left_over;
  for (std::vector<Example>& kind : kinds) {
    group_by_length(kind, per_step);
    Examples rest = kind;
    for (; std::ssize(rest) >= per_step; rest = rest.subspan(per_step))
      steps.push_back(rest.first(per_step));
    left_over.insert(left_over.end(), rest.begin(), rest.end());
  }
  shuffle(steps, random);
  steps.emplace_back(left_over);
  std::ranges::copy(steps | std::views::join, order.begin());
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

  std::mt19937 random(static_cast<std::uint32_t>(spec::data_seed(spec) + epoch));
  shuffle(order_, random);
  if (spec.train_sampling_strategy() == "group_by_length") group_by_length(order_, per_round());
  if (spec.train_sampling_strategy() == "group_by_modality_length")
    group_by_modality(order_, per_round(), random);
}

}  // namespace hone::data
