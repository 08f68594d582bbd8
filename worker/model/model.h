#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "worker/model/block_runner.h"

namespace hone::models {

// All that a language model knows of towers and projectors. Their units come before its blocks'.
class ImageEncoder {
 public:
  virtual ~ImageEncoder() = default;
  // The embeddings of the pictures' tokens, in a row and in the compute dtype.
  virtual Tensor embed(const std::vector<ImageInput>& images, bool trains_tower,
                       BlockRunner& runner) const = 0;
};

// What a family's file assembles.
struct Layers {
  std::optional<Stack> encoder;
  Stack decoder;
  const ops::Weight* logit_bias = nullptr;
  std::shared_ptr<const ImageEncoder> images;
};

Layers assemble_bart(const arch::ModelConfig& config, Parameters& parameters,
                     std::deque<Linear>& linears);
Layers assemble_gpt2(const arch::ModelConfig& config, Parameters& parameters,
                     std::deque<Linear>& linears);
Layers assemble_llama(const arch::ModelConfig& config, Parameters& parameters,
                      std::deque<Linear>& linears);
Layers assemble_llava(const arch::ModelConfig& config, Parameters& parameters,
                      std::deque<Linear>& linears);
Layers assemble_t5(const arch::ModelConfig& config, Parameters& parameters,
                   std::deque<Linear>& linears);

Stack llama_stack(const arch::ModelConfig& config, const Scope& model, std::size_t earlier_units);

// A language model: a decoder, perhaps after an encoder of text or of images. It is built with its
// parameters declared and frozen; it can run once they have been allocated and loaded.
class Model {
 public:
  explicit Model(arch::ModelConfig config);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  const arch::ModelConfig& config() const { return config_; }
  const Layers& layers() const { return layers_; }
  Parameters& parameters() { return parameters_; }
  const Parameters& parameters() const { return parameters_; }
  std::deque<Linear>& linears() { return linears_; }
  at::Device device() const { return parameters_.units().front().working.whole.device(); }
  at::ScalarType dtype() const { return parameters_.units().front().working.whole.scalar_type(); }

  const ops::KernelPlan& plan() const { return parameters_.plan(); }

  // The final hidden states of `batch.output_rows`. The layout says which blocks are recomputed.
  Tensor forward(const Batch& batch, BlockHooks& hooks, const arch::Layout& layout = {}) const;
  // From those states to logits. It is apart so that a loss can take it in chunks.
  const Linear& head() const { return *head_; }
  Tensor logits(const Tensor& states, const Tensor& token_keys = {}) const {
    return ops::linear(plan(), states, head_->projection, token_keys);
  }

  // Gives the cache at least this many rows, and keeps what it has.
  void reserve(KeyValueCache& cache, std::int64_t rows) const;

 private:
  ops::Angles angles_at(const Tensor& positions) const;
  Tensor sinusoids_for(const Batch& batch) const;
  Tensor embed(const Stack& stack, const Batch& batch, BlockRunner& runner) const;
  Tensor run_stack(const Stack& stack, const Batch& given, const Tensor& encoded,
                   BlockRunner& runner) const;

  arch::ModelConfig config_;
  Parameters parameters_;
  std::deque<Linear> linears_;
  Layers layers_;
  const Linear* head_;
  // Put on the device by the first pass that needs them.
  mutable Tensor frequencies_;
  mutable Tensor sinusoids_;
};

}  // namespace hone::models
