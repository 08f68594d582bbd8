// What a generator is asked, and what it answers.
#pragma once

#include "data/generation/decoding.h"
#include "worker/engine/batch_builder.h"

namespace hone::train {

// What it points to must live until it has its answer.
struct Request {
  // What an encoder reads, or else what the decoder continues.
  Ids prompt;
  const data::Decoding* decoding;
  // Its random numbers depend on this alone.
  std::uint64_t seed = 0;
  // Null for the model as it is.
  const models::GuestTerms* adapter = nullptr;
};

struct TokenChance {
  std::int32_t token;
  // By the model's own distribution, before any penalty or temperature.
  float log_prob;
};

struct Answer {
  // With the end token if it has one, and without the prompt or the decoder's start.
  std::vector<std::int32_t> tokens;
  bool has_end_token = false;
  // Whether a limit on its length ended it.
  bool is_cut = false;
  // If they were asked for: for each token its own, and then those of the likeliest in its place.
  std::vector<std::vector<TokenChance>> chances;

  Ids without_end_token() const {
    return Ids(tokens).first(tokens.size() - (has_end_token ? 1 : 0));
  }
};

}  // namespace hone::train
