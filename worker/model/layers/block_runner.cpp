#include "worker/model/layers/block_runner.h"

#include "common/base/progress.h"

namespace hone::models {
namespace {

// The residual stream, and then the slots. The stream's sum is half as much to keep as its terms.
ops::Tensors packed(const Hidden& hidden, const std::set<Slot>& names, Slots& slots) {
  ops::Tensors tensors = {hidden.sum()};
  for (const Slot& name : names) tensors.push_back(slots[name]);
  return tensors;
}

Hidden unpacked(const ops::Tensors& tensors, const std::set<Slot>& names, Slots& slots) {
  for (auto next = tensors.begin(); const Slot& name : names) slots[name] = *++next;
  return {tensors.front(), {}};
}

Hidden run_to_recompute(const Block& block, const Hidden& hidden, Slots& slots,
                        const std::shared_ptr<const Batch>& batch, bool on_host) {
  const SlotUse use = block.slot_use(*batch);
  const auto forward = [&block, batch, use](const ops::Tensors& inputs) {
    Slots own;
    const Hidden out = block.forward(unpacked(inputs, use.reads, own), own, *batch);
    return packed(out, use.writes, own);
  };
  return unpacked(ops::recomputed(packed(hidden, use.reads, slots), forward, on_host), use.writes,
                  slots);
}

}  // namespace

// Autograd goes back through operations in the reverse of their order, so the hook on a unit's
// result runs after all that came later, and before all of the unit's own.
Tensor BlockRunner::run(std::size_t unit, const std::function<Tensor()>& forward) {
  note_progress();
  hooks_.before_forward(unit);
  Tensor result = forward();
  if (result.requires_grad()) {
    result.register_hook([&hooks = hooks_, unit](const Tensor&) {
      note_progress();
      hooks.before_backward(unit);
    });
  }
  return result;
}

Hidden BlockRunner::run(const Block& block, Hidden hidden, Slots& slots,
                        const std::shared_ptr<const Batch>& batch) {
  const bool recomputes = text_blocks_ < layout_.recomputed_blocks;
  if (arch::is_text(block.role())) ++text_blocks_;
  run(block.unit(), [&] {
    hidden = recomputes ? run_to_recompute(block, hidden, slots, batch, layout_.inputs_on_host)
                        : block.forward(std::move(hidden), slots, *batch);
    return hidden.branch;
  });
  return hidden;
}

}  // namespace hone::models
