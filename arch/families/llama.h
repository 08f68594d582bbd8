// The decoder that most families start from. A family's file takes it, and edits what differs.
#pragma once

#include <functional>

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
  bool ties_embeddings = false;
  const char* activation_key = "hidden_act";
  const char* activation = "silu";
};

// Llama without biases: each block is an Attention with RoPE and a gated Mlp, with an RMSNorm
// before each. It has no `gguf`.
Architecture describe_llama_like(Fields& config, const LlamaDefaults& defaults);

// `sliding_window`, as Attention::window has it. Null in the config means no window.
std::int64_t read_window(Fields& config, std::int64_t fallback);

// For each block, whether `layer_types` has `type` for it, and not `full_attention`. Without that
// key, `usual` tells it from the block's index.
std::vector<bool> read_layer_types(Fields& config, const Stack& decoder, const std::string& type,
                                   const std::function<bool(std::size_t)>& usual);
// Gives the window to the blocks that slide, and returns which those are.
std::vector<bool> apply_windows(Fields& config, Stack& decoder, std::int64_t window,
                                const std::function<bool(std::size_t)>& usually_slides);
// Gives the full and the sliding layers each their own RoPE. The bases are defaults.
void apply_rope_of_layers(Fields& config, Architecture& model, const std::vector<bool>& slides,
                          double full_theta, double sliding_theta);
// All blocks but the last of each `period`.
inline auto all_but_every(std::size_t period) {
  return [period](std::size_t index) { return (index + 1) % period != 0; };
}

// Obeys `attention_bias`; and `mlp_bias`.
void read_attention_bias(Fields& config, Stack& decoder, bool fallback = false);
void read_mlp_bias(Fields& config, Stack& decoder);

// An RMSNorm like the decoder's last, with another path and perhaps another width.
Norm norm_like_last(const Stack& decoder, const std::string& path,
                    std::optional<std::int64_t> width = {});
// Gives each head of the queries and keys such a norm.
void add_head_norms(const Stack& decoder, Attention& attention);
// Has the norms that the decoder has so far multiply by 1 + weight.
void centre_norms_on_zero(Stack& decoder);
// A gated MLP whose three modules lie under `path`.
Mlp gated_mlp(const std::string& path, std::int64_t width, std::int64_t wide,
              Activation activation);

GgufRules llama_gguf();

}  // namespace hone::arch
