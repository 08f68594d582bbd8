#include "worker/model/block_runner.h"

#include "common/base/progress.h"

namespace hone::models {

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

Hidden BlockRunner::run(const Block& block, Hidden hidden, const Tensor& encoded,
                        const std::shared_ptr<const Batch>& batch) {
  const bool recomputes = text_blocks_ < layout_.recomputed_blocks;
  if (arch::is_text(block.role())) ++text_blocks_;
  // The sum is half as much to keep as its two terms.
  const auto summed = [&block, batch](const ops::Tensors& inputs) {
    return ops::Tensors{block.forward({inputs[0], {}}, inputs[1], *batch).sum()};
  };
  run(block.unit(), [&] {
    hidden = recomputes
                 ? Hidden{ops::recomputed({hidden.sum(), encoded}, summed, layout_.inputs_on_host)
                              .front(),
                          {}}
                 : block.forward(std::move(hidden), encoded, *batch);
    return hidden.branch;
  });
  return hidden;
}

}  // namespace hone::models
