#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "worker/models/layers.h"

namespace hone::models {

// What a family's file assembles.
struct DecoderLayers {
  Embedding tokens;
  std::optional<Embedding> positions;
  ops::Dropout embedding_dropout;
  std::vector<Block> blocks;
  Norm final_norm;
};

DecoderLayers assemble_llama(const shapes::ModelConfig& config, Parameters& parameters,
                             std::deque<Linear>& linears);
DecoderLayers assemble_gpt2(const shapes::ModelConfig& config, Parameters& parameters,
                            std::deque<Linear>& linears);

inline constexpr const char* kHeadModule = "lm_head";

// A causal language model. It is built with its parameters declared and frozen; it can run once
// they have been allocated and loaded.
class Decoder {
 public:
  explicit Decoder(shapes::ModelConfig config);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  const shapes::ModelConfig& config() const { return config_; }
  const DecoderLayers& layers() const { return layers_; }
  Parameters& parameters() { return parameters_; }
  const Parameters& parameters() const { return parameters_; }
  std::deque<Linear>& linears() { return linears_; }

  // The final hidden states of `batch.output_rows`. With `recompute`, each block keeps only its
  // input for the backward pass.
  Tensor forward(Batch batch, bool recompute = false) const;
  // From those states to logits. It is apart so that a loss can take it in chunks.
  const Linear& head() const { return *head_; }

  KeyValueCache make_cache(std::int64_t rows) const;

 private:
  ops::Angles angles_at(const Tensor& positions) const;
  // The block runner: the seam for what wraps a whole block.
  Hidden run_blocks(Hidden hidden, const Batch& batch, bool recompute) const;

  shapes::ModelConfig config_;
  Parameters parameters_;
  std::deque<Linear> linears_;
  DecoderLayers layers_;
  const Linear* head_;
  // RoPE's frequencies, moved to the device by the first pass.
  mutable Tensor frequencies_;
};

}  // namespace hone::models
