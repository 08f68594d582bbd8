// Attention for a generated token, under the rules of kernels.h.
#pragma once

#include "worker/kernels/kernels.h"

namespace hone::kernels {

// A page of a cache has the keys, or the values, of so many tokens that follow each other.
inline constexpr int kPageTokens = 16;

// Each sequence has one query, which sees all of its keys or a window of the last. head_dim is at
// most kLargestHead, and the options are those of Attention.
struct PagedAttention {
  Element element;
  int sequences;
  int heads;
  int kv_heads;
  int head_dim;
  float scale;
  float soft_cap;
  const float* sinks;
  int window;
  // That any one query sees.
  int most_keys;
  // For each sequence: its number of keys, and where its pages begin in `pages`.
  const std::int32_t* lengths;
  const std::int32_t* first_pages;
  const std::int32_t* pages;
  // [sequences, heads, head_dim]
  const void* q;
  // [pages, kPageTokens, kv_heads, head_dim]
  const void* k;
  const void* v;
  void* out;
};

// On a GPU, a sequence's keys are divided into parts, so that even one sequence fills the card.
struct PagedAttentionInParts : PagedAttention {
  int part_keys;
  int parts;
  // [sequences, heads, parts, 2]: each part's highest score, and the mass of its softmax.
  float* part_masses;
  // [sequences, heads, parts, head_dim]: its weighted values, not yet divided by that.
  float* part_sums;
};

void launch(const PagedAttentionInParts& args, Stream stream);

}  // namespace hone::kernels
