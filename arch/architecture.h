#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "arch/layers/rope.h"
#include "arch/layers/vision.h"
#include "common/base/json.h"

namespace hone::arch {

// Which assembly of layers a model is. Several families share one.
enum class Assembly { kLlama, kGpt2, kBart, kT5, kLlava };
enum class Positions { kRotary, kLearnt, kSinusoidal, kRelative };

inline constexpr const char* kHeadModule = "lm_head";

// Everything in a config.json that changes a model's mathematics. Sizes are the decoder's.
struct ModelConfig {
  struct Block {
    // A query sees this many keys, its own among them; 0 for all.
    std::int64_t window = 0;
    double attention_scale = 1;
  };

  // Where an encoder differs from the decoder, and the tokens that the two need.
  struct Encoder {
    std::size_t blocks;
    std::int64_t heads;
    std::int64_t intermediate_size;
    std::int64_t vocab_size;
    bool shares_embeddings = true;
    std::int32_t pad_token;
    // Unset for mBART, whose decoder starts from a target's last token.
    std::optional<std::int32_t> decoder_start_token;
  };

  // bitsandbytes has already put the stored matrices in 4 bits.
  struct Stored4Bits {
    bool nested;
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
  std::optional<Encoder> encoder;
  std::optional<Vision> vision;

  Activation activation = Activation::kSilu;
  double norm_epsilon = 0;
  bool gated_mlp = false;
  // A norm follows each sum with the residual, and none ends a stack.
  bool norms_after = false;
  Positions positions = Positions::kRotary;
  std::optional<Rope> rope;
  // Of T5's relative positions.
  std::int64_t buckets = 0;
  std::int64_t farthest_bucket = 0;
  // They multiply the tokens' embeddings, and the head's input.
  double embedding_scale = 1;
  double output_scale = 1;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  bool tied_embeddings = false;
  // Its published weights give activations beyond fp16's range.
  bool overflows_fp16 = false;
  // The embedding row that gets no gradient from the look-up.
  std::optional<std::int64_t> padding_index;

  double attention_dropout = 0;
  double embedding_dropout = 0;
  double residual_dropout = 0;
  double activation_dropout = 0;

  std::optional<Stored4Bits> stored_in_4_bits;
  // The ends of the paths of modules that never go into 4 bits, or the starts.
  std::vector<std::string> unquantised;

  // What PEFT adapts when it is given no targets.
  std::vector<std::string> peft_targets;

  std::int64_t query_width() const { return heads * head_dim; }
  std::int64_t key_width() const { return kv_heads * head_dim; }
  // Whether positions come from a table, which makes `context` a hard limit.
  bool limits_positions() const {
    return positions == Positions::kLearnt || positions == Positions::kSinusoidal;
  }
  bool has_layer_norms() const {
    return assembly == Assembly::kGpt2 || assembly == Assembly::kBart;
  }
  // Without a tower's.
  std::int64_t block_count() const { return std::ssize(blocks) + (encoder ? encoder->blocks : 0); }
  // Whether a linear layer of a block may be held in 4 bits.
  bool quantises(const std::string& module) const;
};

// The values of `model_type` that Hone knows.
std::vector<std::string> model_types();

// Takes configs as transformers 4 and 5 write them. Refuses an unknown architecture, and by name
// any setting whose mathematics Hone lacks.
ModelConfig parse_model_config(const Json& json);
// An adapter that holds resized embeddings decides the size of the vocabulary.
ModelConfig read_model_config(const std::filesystem::path& folder,
                              const std::optional<std::filesystem::path>& adapter = {});

// For a tensor of an adapter's file that is the whole of the embeddings or of the head, as PEFT
// saves them once they are resized: its name in the model. Otherwise nothing.
std::optional<std::string> vocabulary_tensor(const std::string& name_in_adapter);

}  // namespace hone::arch
