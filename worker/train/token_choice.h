// From a row of logits to a token.
#pragma once

#include <ATen/ATen.h>

#include "data/decoding.h"
#include "worker/train/batch_builder.h"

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

// Chooses a token from one row of logits on the host. `draw` is uniform in [0, 1), and unused at
// temperature 0.
std::int32_t choose_token(const at::Tensor& logits, const v1::Generation& settings, double draw);

}  // namespace hone::train
