// Self-attention and cross-attention. worker/model/layers/attention.cpp runs them.
#pragma once

#include <memory>

#include "arch/layers/cost.h"
#include "arch/layers/rope.h"

namespace hone::arch {

enum class ImageSight {
  kCausal,
  // All that follow them, and of those before them what the window holds.
  kLater,
  kWhole,
};

struct Attention {
  // The norms of queries and keys, before RoPE. One as wide as a head norms each head by itself;
  // one as wide as its projection norms all heads together.
  struct QkNorms {
    Norm query;
    Norm key;
  };

  // [queries | keys | values], as three parts or as one. It may lack the values, or both, as below.
  Linear qkv;
  Linear output;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_dim = 0;
  // Multiplies the scores.
  double scale = 1;
  bool causal = true;
  // A query sees this many keys, its own among them, and without a causal mask as many again on
  // its other side; 0 for all.
  std::int64_t window = 0;
  // Layers that point to the same one share its angles. Null without rotary positions.
  std::shared_ptr<const Rope> rope;
  std::optional<QkNorms> qk_norms;
  // Its stack's relative bias is added to the scores.
  bool has_relative_bias = false;
  // Of the attention weights.
  Dropout dropout;
  // Unless it is 0, scaled scores become soft_cap * tanh(score / soft_cap).
  double soft_cap = 0;
  // For each head, one more score in every softmax, with no value.
  std::optional<BareTensor> sinks;
  // Each query head is followed by a gate, whose sigmoid multiplies that head's output.
  bool has_gate = false;
  // Each value head has an RMSNorm without weights.
  bool norms_values = false;
  // The values are the keys before their norm and their turn.
  bool values_are_keys = false;
  // Later layers read its keys and values, by this number.
  std::optional<std::size_t> lends_keys;
  // It has no keys and values, nor their norms, and reads those that an earlier layer lends.
  std::optional<std::size_t> borrows_keys;
  // In a decoder, what an image's tokens see of each other.
  ImageSight image_sight = ImageSight::kCausal;
  // In a tower: a patch sees only those of its own window.
  bool in_windows = false;

  std::int64_t query_width() const { return heads * head_dim; }
  std::int64_t key_width() const { return kv_heads * head_dim; }
  bool norms_each_head() const { return qk_norms && qk_norms->query.width == head_dim; }
};

// From a decoder's tokens to the encoder's output for their source.
struct CrossAttention {
  Linear query;
  // [keys | values]
  Linear key_value;
  Linear output;
  std::int64_t heads = 0;
  std::int64_t head_dim = 0;
  double scale = 1;
  Dropout dropout;
};

void list_modules(const Attention& layer, const ModuleLister& list);
void list_modules(const CrossAttention& layer, const ModuleLister& list);

LayerMemory memory_of(const Attention& layer, const StackLoad& load, const TrainingMode& mode);
LayerMemory memory_of(const CrossAttention& layer, const StackLoad& load, const TrainingMode& mode);

LayerProducts products_of(const Attention& layer, std::int64_t tokens, std::int64_t source_tokens);
LayerProducts products_of(const CrossAttention& layer, std::int64_t tokens,
                          std::int64_t source_tokens);

}  // namespace hone::arch
