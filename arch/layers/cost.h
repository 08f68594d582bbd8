// The terms in which each kind of layer states its memory and its arithmetic.
#pragma once

#include "arch/kernels/kernel_plan.h"
#include "arch/layers/module.h"

namespace hone::arch {

inline constexpr double kFloatBytes = 4;

// A pass, as the layers of one stack see it.
struct StackLoad {
  double tokens = 0;
  // The sum of the squares of its sequences' lengths.
  double pairs = 0;
  // The encoder's tokens, and the sum of the products of each sequence's length and its source's.
  double source_tokens = 0;
  double source_pairs = 0;
  // Those that sequences take over from others, and that `tokens` does not count again.
  double shared_tokens = 0;

  // The sum of its sequences' lengths.
  double path_tokens() const { return tokens + shared_tokens; }
};

// What decides a layer's memory, besides its sizes.
struct TrainingMode {
  KernelPlan plan;
  // Every weight is trained, and not an adapter.
  bool trains_weights = false;
  // An adapter's dropout is applied to the inputs of linear layers.
  bool drops_inputs = false;
  // The ranks of the adapter's terms on the experts' two projections; 0 for none.
  std::int64_t gate_up_rank = 0;
  std::int64_t down_rank = 0;

  // The bytes a value of a dropout's mask, which only the twin keeps.
  double mask_bytes(const Dropout& dropout) const {
    return dropout.probability > 0 && !plan.has(Kernel::kDropout) ? 1 : 0;
  }

  // What a norm keeps for each token. The twins keep its input in fp32, and RMSNorm's also its
  // output before a weight that is trained.
  double norm_bytes(const Norm& norm) const {
    if (plan.has(norm.centres ? Kernel::kLayerNorm : Kernel::kRmsNorm))
      return static_cast<double>(norm.width) * plan.element_size();
    return norm.width * kFloatBytes * (trains_weights && !norm.centres ? 2 : 1);
  }
};

// In bytes. The inputs that linear layers keep are counted apart, since they depend on the adapter.
struct LayerMemory {
  // From the forward pass until the backward pass.
  double kept = 0;
  // The most that it needs besides, for a moment of its backward pass.
  double temporary = 0;
};

// The multiplications in a forward pass of one sequence.
struct LayerProducts {
  // Of a weight and a state.
  double with_weights = 0;
  // Of two states, as in attention.
  double between_states = 0;
};

}  // namespace hone::arch
