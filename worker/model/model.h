#pragma once

#include "worker/model/text_stack.h"
#include "worker/model/vision/image_encoder.h"

namespace hone::models {

// Runs a description: a decoder, perhaps after an encoder of text or of images.
//
// It is built with its parameters declared and frozen. The caller then attaches any adapter, marks
// what is trained, allocates the parameters and loads them, in that order. One thread at a time may
// use it.
class Model {
 public:
  explicit Model(arch::Architecture architecture);

  const arch::Architecture& architecture() const { return architecture_; }
  Parameters& parameters() { return parameters_; }
  const Parameters& parameters() const { return parameters_; }
  std::deque<Linear>& linears() { return modules_.linears(); }
  const std::deque<Linear>& linears() const { return modules_.linears(); }

  // The decoder's.
  Embedding& embeddings() { return decoder_.tokens(); }
  const Parameter& table() const {
    return *modules_.at(architecture_.decoder().table_path()).weight;
  }
  // These three are known once the parameters are allocated.
  at::Device device() const { return parameters_.units().front().working.whole.device(); }
  at::ScalarType dtype() const { return parameters_.units().front().working.whole.scalar_type(); }
  const ops::KernelPlan& plan() const { return parameters_.plan(); }

  struct Output {
    // The final hidden states of `batch.output_rows`.
    Tensor states;
    // As Slot::Kind::kRouterLoad, if the batch asks for it.
    Tensor router_load;
  };
  // The layout says which blocks are recomputed.
  Output forward(const Batch& batch, BlockHooks& hooks, const arch::Layout& layout = {}) const;

  // From those states to logits. It is apart so that a loss can take it in chunks.
  const Linear& head() const { return *modules_.at(architecture_.head.path).linear; }
  Tensor logits(const Tensor& states, const Tensor& token_keys = {}) const;
  // For a model that gives scores: from a state for each sequence to those, in fp32.
  Tensor scores(const Tensor& pooled, const Tensor& sequence_keys) const;

 private:
  arch::Architecture architecture_;
  Parameters parameters_;
  Modules modules_{architecture_, parameters_};
  std::optional<ImageEncoder> images_;
  std::optional<TextStack> encoder_;
  TextStack decoder_{architecture_, architecture_.decoder(), modules_};
};

}  // namespace hone::models
