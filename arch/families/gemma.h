// What all Gemmas share.
#pragma once

#include "arch/families/llama.h"

namespace hone::arch {

struct GemmaDefaults {
  std::int64_t vocab_size;
  std::int64_t layers;
  std::int64_t context;
  // Its norms multiply by 1 + weight.
  bool centres_norms;
};

// Llama with scaled and tied embeddings, GELU, and a norm after each layer as well as before it.
Architecture describe_gemma_like(Fields& config, const GemmaDefaults& defaults);

}  // namespace hone::arch
