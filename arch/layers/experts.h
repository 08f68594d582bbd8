// A mixture of experts: gated MLPs, of which a router picks a few for each token.
// worker/model/layers/experts.cpp runs it.
#pragma once

#include "arch/layers/mlp.h"

namespace hone::arch {

struct Router {
  // To a logit for each expert. The largest `top_k` are picked, and weigh by their softmax.
  Linear logits;
  std::int64_t top_k = 0;
  // A token's weights are scaled to add up to 1.
  bool renormalises = true;
  // transformers has `logits` as a linear layer, and not as a parameter of the router's.
  bool is_linear_layer = false;
  // If set, the input first goes through an RMSNorm with this weight.
  std::optional<BareTensor> norm_weight;
  double norm_epsilon = 0;
  // Multiplies the logits.
  double scale = 1;
  // Multiplies each expert's weight.
  std::optional<BareTensor> expert_scales;
};

// An MLP that every token takes: after(mlp(before(x))) * sigmoid(gate(x)).
struct SharedExpert {
  Mlp mlp;
  std::optional<Norm> before;
  std::optional<Norm> after;
  std::optional<Linear> gate;
};

// after(mixture(before(x))) + shared(x). The router reads x itself.
struct Experts {
  Router router;
  StackedLinear gate_up;
  StackedLinear down;
  // [experts, outputs] each; both or neither.
  std::optional<BareTensor> gate_up_bias;
  std::optional<BareTensor> down_bias;
  // SiLU, or the tanh form of GELU.
  Activation activation = Activation::kSilu;
  // It has gpt-oss's gate in place of that, whose inputs alternate and are cut off.
  bool clamps = false;
  std::optional<Norm> before;
  std::optional<Norm> after;
  std::optional<SharedExpert> shared;

  std::int64_t count() const { return down.experts; }
};

void list_modules(const Experts& layer, const ModuleLister& list);
LayerMemory memory_of(const Experts& layer, const StackLoad& load, const TrainingMode& mode);
LayerProducts products_of(const Experts& layer, std::int64_t tokens, std::int64_t source_tokens);

}  // namespace hone::arch
