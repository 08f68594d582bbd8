// Answers to prompts: greedy, sampled or by beam search, many side by side over a key-value cache.
#pragma once

#include "data/generation/decoding.h"
#include "worker/engine/batch_builder.h"

namespace hone::train {

struct Answer {
  // With the end token if it has one, and without the prompt or the decoder's start.
  std::vector<std::int32_t> tokens;
  bool has_end_token = false;
  // Whether a limit on its length ended it.
  bool is_cut = false;

  Ids without_end_token() const {
    return Ids(tokens).first(tokens.size() - (has_end_token ? 1 : 0));
  }
};

// A prompt is what an encoder reads, or else what the decoder continues. An answer depends on the
// other prompts only by rounding. Fewer go side by side if memory runs out. Every rank is given all
// the prompts, answers some, and gets all the answers. Ranks that divide the weights throw
// NeedsSmallerLayout instead, and each of the job's `memory_retries` halves what goes side by side.
std::vector<Answer> search(const Engine& engine, const std::vector<Ids>& prompts,
                           const data::Decoding& decoding, std::int64_t tokens_per_pass,
                           int memory_retries);

}  // namespace hone::train
