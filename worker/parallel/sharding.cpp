#include "worker/parallel/sharding.h"

namespace hone::parallel {
namespace {

using models::Buffer;
using models::Unit;

std::array<const Buffer*, 3> weights_of(const Unit& unit) {
  return {&unit.frozen, &unit.packed, &unit.working};
}

}  // namespace

void Sharding::begin_pass(Pass pass) {
  end_pass();
  if (pass == Pass::kWithoutGradients && parameters_.shard_config().stage == 3)
    ranks_.host.any(true);
  open(pass);
}

void Sharding::serve_the_others() {
  end_pass();
  while (parameters_.shard_config().stage == 3 && ranks_.host.any(false)) {
    open(Pass::kWithoutGradients);
    end_pass();
  }
}

void Sharding::open(Pass pass) {
  pass_ = pass;

  visit_ = 0;
  enter(0);
}

void Sharding::end_pass() {
  if (!visit_) return;
  go_to(2 * unit_count() - 1);
  if (pass_ != Pass::kWithoutGradients) begin_summing(0);
  finish_summing();
  release_weights(0);
  visit_.reset();
}

void Sharding::drop_gradients() {
  finish_summing();
  while (!gathered_.empty()) release_weights(gathered_.begin()->first);
  visit_.reset();
  for (const Unit& unit : parameters_.units()) {
    unit.gradient.let_go();
    (unit.gradient.is_divided ? unit.gradient.share : unit.gradient.whole).zero_();
  }
}

bool Sharding::makes(std::size_t visit) const {
  if (visit < unit_count() || unit_at(visit) == 0) return true;
  return pass_ != Pass::kWithoutGradients && parameters_.units()[unit_at(visit)].has_backward;
}

std::size_t Sharding::next_after(std::size_t visit) const {
  while (!makes(++visit)) {
  }
  return visit;
}

void Sharding::go_to(std::size_t visit) {
  while (*visit_ < visit) {
    leave(*visit_);
    visit_ = next_after(*visit_);
    if (unit_at(*visit_) > 0) enter(*visit_);
  }
}

void Sharding::enter(std::size_t visit) {
  const std::size_t unit = unit_at(visit);
  begin_gathering(unit);
  for (const Wait& wait : std::exchange(gathered_[unit], {})) wait();
  begin_gathering(unit_at(next_after(visit)));
  const Buffer& gradient = parameters_.units()[unit].gradient;
  const bool adds_to_it = pass_ != Pass::kWithoutGradients && (unit == 0 || visit >= unit_count());
  if (!adds_to_it || !gradient.is_divided) return;
  gradient.take_room();
  gradient.whole.zero_();
}

void Sharding::leave(std::size_t visit) {
  const std::size_t unit = unit_at(visit);
  if (unit == 0) return;
  if (unit_at(next_after(visit)) != unit) release_weights(unit);
  if (visit >= unit_count()) begin_summing(unit);
}

void Sharding::begin_gathering(std::size_t unit) {
  const auto [entry, is_new] = gathered_.try_emplace(unit);
  for (const Buffer* buffer : weights_of(parameters_.units()[unit])) {
    if (!is_new || !buffer->is_divided || buffer->whole.numel() == 0) continue;
    buffer->take_room();
    entry->second.push_back(ranks_.device.gather(buffer->whole, buffer->share));
  }
}

void Sharding::release_weights(std::size_t unit) {
  for (const Wait& wait : gathered_[unit]) wait();
  gathered_.erase(unit);
  for (const Buffer* buffer : weights_of(parameters_.units()[unit])) buffer->let_go();
}

// Gradients that stay whole add up over the passes, and cross the network once a step.
void Sharding::begin_summing(std::size_t unit) {
  const Buffer& gradient = parameters_.units()[unit].gradient;
  if (gradient.whole.numel() == 0 || (!gradient.is_divided && pass_ != Pass::kLast)) return;
  finish_summing();
  if (parameters_.shard_config().stage == 0) {
    summing_ = ranks_.device.sum(gradient.whole);
    return;
  }
  const Tensor sum = at::empty_like(gradient.share);
  summing_ = [&gradient, sum, wait = ranks_.device.sum_into_shares(sum, gradient.whole)] {
    wait();
    if (!gradient.is_divided) gradient.whole.zero_();
    gradient.share.add_(sum);
    gradient.let_go();
  };
}

void Sharding::finish_summing() {
  if (summing_) std::exchange(summing_, nullptr)();
}

// Even where all ranks have all gradients, each sums only its range, so that none rounds otherwise.
Tensor Sharding::sum_of_squares() const {
  const models::ShardConfig& shard_config = parameters_.shard_config();
  ops::Tensors ranges;
  for (const Unit& unit : parameters_.units()) {
    const Tensor& share = unit.gradient.share;
    if (share.numel() > 0)
      ranges.push_back(shard_config.stage > 0 ? share : shard_config.share_of(share));
  }
  Tensor sum = ops::sum_of_squares(parameters_.plan(), ranges);
  ranks_.device.sum(sum.view(1))();
  return sum;
}

void Sharding::spread_weights() const {
  parameters_.forget_derived_forms();
  const int stage = parameters_.shard_config().stage;
  for (const Unit& unit : parameters_.units()) {
    if ((stage == 1 || stage == 2) && unit.working.whole.numel() > 0)
      ranks_.device.gather(unit.working.whole, unit.working.share)();
  }
}

}  // namespace hone::parallel
