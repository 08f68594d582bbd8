#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/json.h"
#include "shapes/rope.h"

namespace hone::shapes {

// Which assembly of layers a model is. Several families share one.
enum class Assembly { kLlama, kGpt2 };
enum class Activation { kSilu, kGelu, kGeluTanh, kRelu };

// Everything in a config.json that changes a model's mathematics.
struct ModelConfig {
  struct Block {
    // A query sees this many keys, its own among them; 0 for all.
    std::int64_t window = 0;
    double attention_scale = 1;
  };

  std::string model_type;
  Assembly assembly = Assembly::kLlama;
  std::int64_t vocab_size = 0;
  std::int64_t hidden_size = 0;
  std::int64_t intermediate_size = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_dim = 0;
  std::int64_t context = 0;
  std::vector<Block> blocks;

  Activation activation = Activation::kSilu;
  double norm_epsilon = 0;
  // Without it, positions are learnt and `context` is a hard limit.
  std::optional<Rope> rope;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  bool tied_embeddings = false;
  // The embedding row that gets no gradient from the look-up.
  std::optional<std::int64_t> padding_index;

  double attention_dropout = 0;
  double embedding_dropout = 0;
  double residual_dropout = 0;

  // What PEFT adapts when it is given no targets.
  std::vector<std::string> peft_targets;

  std::int64_t query_width() const { return heads * head_dim; }
  std::int64_t key_width() const { return kv_heads * head_dim; }
};

// Takes configs as transformers 4 and 5 write them. Refuses an unknown architecture, and by name
// any setting whose mathematics Hone lacks.
ModelConfig parse_model_config(const Json& json);
ModelConfig read_model_config(const std::filesystem::path& folder);

}  // namespace hone::shapes
