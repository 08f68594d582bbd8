// From a row of logits to a token.
#pragma once

#include <ATen/ATen.h>

#include "data/generation/decoding.h"
#include "worker/engine/batch_builder.h"

namespace hone::train {

// A sequence that is about to get a token.
struct Growing {
  // With the prompt, or the decoder's start.
  Ids tokens;
  std::int64_t prompt_length;
  std::int64_t length_limit;
};

// Applies the penalties, bans and forced tokens of the settings to fp32 scores, a row for each
// sequence.
void steer_(const at::Tensor& scores, const std::vector<Growing>& sequences,
            const data::Decoding& decoding);

// Samples a token from each row of logits, where they lie. Each row has a draw, uniform in [0, 1).
at::Tensor sample_tokens(const ops::KernelPlan& plan, const at::Tensor& logits,
                         const v1::Generation& settings, const std::vector<double>& draws);

}  // namespace hone::train
