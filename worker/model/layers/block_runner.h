// The seam for what wraps a whole block: recomputation, and the ranks' exchange of its weights.
#pragma once

#include "arch/plan/memory.h"
#include "worker/model/layers/layer.h"

namespace hone::models {

// Told of each unit but the root just before a pass uses it, and so that it is done with those
// before. A forward pass goes up through the units and a backward pass down; both may skip some.
class BlockHooks {
 public:
  virtual ~BlockHooks() = default;
  virtual void before_forward(std::size_t unit) = 0;
  virtual void before_backward(std::size_t unit) = 0;
};

// For one pass. The hooks must outlive its backward pass.
class BlockRunner {
 public:
  BlockRunner(const ops::KernelPlan& plan, const arch::Layout& layout, BlockHooks& hooks)
      : plan_(plan), layout_(layout), hooks_(hooks) {}

  const ops::KernelPlan& plan() const { return plan_; }

  // It recomputes the first text blocks, and if any then all of a tower's.
  Hidden run(const Block& block, Hidden hidden, Slots& slots,
             const std::shared_ptr<const Batch>& batch);
  // For a unit that is no block. `forward` makes its result last.
  Tensor run(std::size_t unit, const std::function<Tensor()>& forward);

 private:
  ops::KernelPlan plan_;
  arch::Layout layout_;
  BlockHooks& hooks_;
  std::int64_t text_blocks_ = 0;
};

}  // namespace hone::models
