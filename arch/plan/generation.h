// What generation takes of a device, beside the weights.
#pragma once

#include "arch/architecture.h"
#include "arch/kernels/kernel_plan.h"

namespace hone::arch {

// How much a generator does at once. It changes speed, memory and rounding, never the mathematics.
// A request that needs more runs alone.
struct GenerationLimits {
  std::int64_t tokens_per_pass;
  std::int64_t sequences;
  std::int64_t cached_tokens;
  bool shares_prefixes = true;
};

// In bytes, for one of each.
struct GenerationCosts {
  double token_in_pass = 0;
  // Its logits, and its recurrent states.
  double sequence = 0;
  double cached_token = 0;

  GenerationCosts(const Architecture& model, const KernelPlan& plan);

  double of(const GenerationLimits& load) const {
    return load.tokens_per_pass * token_in_pass + load.sequences * sequence +
           load.cached_tokens * cached_token;
  }
  // Passes and sequences each get at most a quarter of the room, and the cache the rest.
  GenerationLimits within(double bytes, std::int64_t most_tokens,
                          std::int64_t most_sequences) const;
};

}  // namespace hone::arch
