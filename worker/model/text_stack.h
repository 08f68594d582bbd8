#pragma once

#include "worker/model/layers/block_runner.h"
#include "worker/model/layers/rope_tables.h"
#include "worker/model/vision/image_encoder.h"

namespace hone::models {

// Runs an encoder or a decoder. The description, which the stack is part of, and the modules must
// outlive it.
class TextStack {
 public:
  TextStack(const arch::Architecture& model, const arch::Stack& stack, const Modules& modules);

  // The last states of all the batch's tokens. `slots` has what the stack reads of an earlier one,
  // and is left with what its blocks wrote.
  Tensor forward(const Batch& batch, const ImageStates& images, Slots& slots,
                 BlockRunner& runner) const;
  Embedding& tokens() { return tokens_; }

 private:
  Tensor embed(const Batch& batch, const Tensor& images) const;
  Tensor with_noise(const Tensor& embedded, const Batch& batch) const;
  void add_layer_inputs(const Tensor& embedded, const Batch& batch, Slots& slots) const;
  Tensor sinusoids_for(const Batch& batch) const;

  struct LayerInputs {
    Embedding table;
    const Linear* projection;
    Norm norm;
  };

  const arch::TokenInput& input_;
  Embedding tokens_;
  std::optional<Embedding> positions_;
  std::optional<Embedding> token_types_;
  std::optional<Norm> input_norm_;
  ops::Dropout input_dropout_;
  std::optional<LayerInputs> layer_inputs_;
  std::vector<Block> blocks_;
  std::optional<Norm> final_norm_;
  ops::Dropout final_dropout_;
  RopeTables ropes_;
  // It is put on the device by the first pass that needs it.
  mutable Tensor sinusoids_;
};

}  // namespace hone::models
