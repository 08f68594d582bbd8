// The decoder that most families start from. A family's file takes it, and edits what differs.
#pragma once

#include "arch/families/config_fields.h"

namespace hone::arch {

// transformers' defaults for a family's config. These are Llama's.
struct LlamaDefaults {
  std::int64_t vocab_size = 32000;
  std::int64_t hidden_size = 4096;
  std::int64_t intermediate_size = 11008;
  std::int64_t layers = 32;
  std::int64_t heads = 32;
  // Unset, they follow from the number of heads.
  std::optional<std::int64_t> kv_heads;
  std::optional<std::int64_t> head_dim;
  std::int64_t context = 2048;
  double norm_epsilon = 1e-6;
  std::optional<std::int64_t> pad_token;
  RopeDialect rope;
};

// Llama without biases: each block is an Attention with RoPE and a gated Mlp, with an RMSNorm
// before each. It has no `gguf`.
Architecture describe_llama_like(Fields& config, const LlamaDefaults& defaults);

// `sliding_window`, as Attention::window has it. Null in the config means no window.
std::int64_t read_window(Fields& config, std::int64_t fallback);

}  // namespace hone::arch
