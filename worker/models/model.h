#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "shapes/memory.h"
#include "worker/models/layers.h"

namespace hone::models {

// What a family's file assembles.
struct Layers {
  std::optional<Stack> encoder;
  Stack decoder;
  const ops::Weight* logit_bias = nullptr;
};

Layers assemble_bart(const shapes::ModelConfig& config, Parameters& parameters,
                     std::deque<Linear>& linears);
Layers assemble_gpt2(const shapes::ModelConfig& config, Parameters& parameters,
                     std::deque<Linear>& linears);
Layers assemble_llama(const shapes::ModelConfig& config, Parameters& parameters,
                      std::deque<Linear>& linears);
Layers assemble_t5(const shapes::ModelConfig& config, Parameters& parameters,
                   std::deque<Linear>& linears);

// A language model: a decoder, perhaps after an encoder. It is built with its parameters declared
// and frozen; it can run once they have been allocated and loaded.
class Model {
 public:
  explicit Model(shapes::ModelConfig config);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  const shapes::ModelConfig& config() const { return config_; }
  const Layers& layers() const { return layers_; }
  Parameters& parameters() { return parameters_; }
  const Parameters& parameters() const { return parameters_; }
  std::deque<Linear>& linears() { return linears_; }
  at::Device device() const { return parameters_.units().front().master.device(); }

  // The final hidden states of `batch.output_rows`. The layout says which blocks are recomputed.
  Tensor forward(const Batch& batch, const shapes::Layout& layout = {}) const;
  // From those states to logits. It is apart so that a loss can take it in chunks.
  const Linear& head() const { return *head_; }

  // Gives the cache at least this many rows, and keeps what it has.
  void reserve(KeyValueCache& cache, std::int64_t rows) const;

 private:
  ops::Angles angles_at(const Tensor& positions) const;
  Tensor embed(const Stack& stack, const Batch& batch) const;
  // The block runner: the seam for what wraps a whole block. It recomputes the first `recomputed`.
  Tensor run_stack(const Stack& stack, const Batch& given, const Tensor& encoded,
                   std::int64_t recomputed, bool inputs_on_host) const;

  shapes::ModelConfig config_;
  Parameters parameters_;
  std::deque<Linear> linears_;
  Layers layers_;
  const Linear* head_;
  // Those of RoPE or of the sinusoids, put on the device by the first pass.
  mutable Tensor frequencies_;
};

}  // namespace hone::models
