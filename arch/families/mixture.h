// What the families with experts share.
#pragma once

#include "arch/families/llama.h"

namespace hone::arch {

struct MixtureSizes {
  std::int64_t experts;
  std::int64_t top_k;
  // Of an expert's activation.
  std::int64_t wide;
};

// `num_experts` or `num_local_experts`, and `num_experts_per_tok`. `wide` is taken as it is.
MixtureSizes read_mixture_sizes(Fields& config, const MixtureSizes& defaults);

// Experts under `path` with the MLP's width and activation, and the router `router_path`.
Experts experts_like(const Mlp& mlp, const MixtureSizes& sizes, const std::string& path,
                     const std::string& router_path);

// `router_aux_loss_coef`.
double read_balancing(Fields& config);

}  // namespace hone::arch
