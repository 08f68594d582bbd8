// What a gated delta net does between its two projections: a short causal convolution, the gated
// delta rule, and a gated norm of each head.
#pragma once

#include "worker/ops/sequences.h"

namespace hone::ops {

// The weights must outlive the backward pass.
struct DeltaNet {
  // It is added to the square of a query's or key's length.
  static constexpr double kLengthEpsilon = 1e-6;

  // Each query and key head serves value_heads / key_heads neighbouring value heads.
  std::int64_t key_heads;
  std::int64_t value_heads;
  std::int64_t key_dim;
  std::int64_t value_dim;
  // [channels, taps], for the queries, keys and values. The last tap takes the token itself.
  const Weight* convolution;
  // [1, value_heads] each. A state decays by exp(-exp(a_log) * softplus(a + dt_bias)).
  const Weight* a_log;
  const Weight* dt_bias;
  // [value_dim]
  const Weight* norm;
  double epsilon;

  std::int64_t channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  std::int64_t taps() const { return convolution->value.size(1); }
};

// All that a delta net knows of each sequence's earlier tokens. Zeros stand for none.
struct RecurrentState {
  // [sequences, taps - 1, channels]: the convolution's last inputs, in the compute dtype.
  Tensor inputs;
  // [sequences, value_heads, key_dim, value_dim], in fp32.
  Tensor memory;
};

// `projected` has rows of [queries | keys | values | z | b | a], and the result is
// [tokens, value_heads * value_dim]. Nothing passes from one sequence to the next; of `sequences`
// it reads the queries' lengths, none of which may be 0, and their bounds. In a tree, the rule
// runs along each whole path.
//
// With a `state`, which is for passes without gradients, each sequence goes on from its row, or
// from nothing if the tensors are undefined. It is replaced by the state after the last tokens.
Tensor delta_net(const KernelPlan& plan, const Tensor& projected, const DeltaNet& layer,
                 const Sequences& sequences, RecurrentState* state = nullptr);

}  // namespace hone::ops
