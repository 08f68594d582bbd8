// From a row of logits to a token, under the rules of kernels.h.
#pragma once

#include "worker/kernels/kernels.h"

namespace hone::kernels {

// The limits apply in this order, and tokens with equal logits are kept together.
struct SamplingRule {
  // 0 takes the first of the likeliest tokens.
  float temperature = 0;
  // 0 for all.
  std::int32_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
  std::int32_t key = 0;
};

// The tokens that a rule keeps run a race, which each wins as often as it should: the winner has
// the highest weight / -log(1 - draw). A token's draw is (bits + 0.5) / 2^32, for the bits
// scramble(key ^ scramble(token)). Unlike a walk along the running sum, that needs no order of the
// tokens, and rounding changes the winner only where two are all but level.
struct Sampling {
  std::int64_t rows;
  int vocabulary;  // Any size.
  const float* logits;
  const SamplingRule* rules;
  // -1 for a row that has a NaN, or no finite peak.
  std::int32_t* tokens;
};

void launch(const Sampling& args, Stream stream);

}  // namespace hone::kernels
