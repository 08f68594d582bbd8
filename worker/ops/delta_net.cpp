#include "worker/ops/delta_net.h"

#include "worker/ops/plain_delta_net.h"

namespace hone::ops {
namespace {

RecurrentState blank_state(const Tensor& projected, const DeltaNet& layer, std::int64_t sequences) {
  return {projected.new_zeros({sequences, layer.taps() - 1, layer.channels()}),
          projected.new_zeros({sequences, layer.value_heads, layer.key_dim, layer.value_dim},
                              at::kFloat)};
}

}  // namespace

Tensor delta_net(const KernelPlan& /*plan*/, const Tensor& projected, const DeltaNet& layer,
                 const Sequences& sequences, RecurrentState* state) {
  const std::vector<std::int64_t>& lengths = sequences.query_lengths;
  if (state) {
    if (!state->memory.defined()) *state = blank_state(projected, layer, std::ssize(lengths));
    return plain_delta_net(projected, layer, lengths, *state);
  }
  // Autograd would keep some thirty fp32 values for each one of the result.
  return recomputed({projected}, [layer, lengths](const Tensors& inputs) {
    RecurrentState blank = blank_state(inputs[0], layer, std::ssize(lengths));
    return Tensors{plain_delta_net(inputs[0], layer, lengths, blank)};
  })[0];
}

}  // namespace hone::ops
