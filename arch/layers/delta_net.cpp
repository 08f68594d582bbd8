#include "arch/layers/delta_net.h"

namespace hone::arch {
namespace {

// It follows worker/ops/delta_net.cpp.
bool runs_in_kernels(const DeltaNet& layer, const KernelPlan& plan) {
  if (!plan.has(Kernel::kDeltaRule)) return false;
  if (plan.is_cpu) return layer.key_dim % 16 == 0 && layer.value_dim % 16 == 0;
  return layer.convolution.inputs == 4 && layer.key_dim == layer.value_dim &&
         (layer.key_dim == 128 || layer.key_dim == 16);
}

// For each token: what the backward pass holds besides the gradients that it takes and gives.
double working_bytes(const DeltaNet& layer, const TrainingMode& mode) {
  const KernelPlan& plan = mode.plan;
  const double channels = layer.convolution.outputs();
  const double taps = layer.convolution.inputs;
  const double values = layer.value_heads * layer.value_dim;
  const auto of_chunks = [&](double size, double squares, double memories) {
    return layer.value_heads * squares * size + memories * layer.key_dim * values / size;
  };
  if (!runs_in_kernels(layer, plan)) {
    constexpr double kChunk = 64;
    const double of_rule = 14 * values + of_chunks(kChunk, 7, 1);
    return kFloatBytes * (channels * (mode.trains_weights ? 3 + taps : 3) + 4 * values + of_rule);
  }
  if (plan.is_cpu) return 0;
  const double chunk = plan.dtype == Dtype::kBf16 || plan.dtype == Dtype::kFp8 ? 64 : 32;
  // A thread leaves the convolution's gradient for a run of 16 tokens.
  const double parts = mode.trains_weights ? kFloatBytes * channels * taps / 16 : 0;
  return plan.element_size() * (channels + 4 * values + of_chunks(chunk, 2, 2)) + parts;
}

}  // namespace

void list_modules(const DeltaNet& layer, const ModuleLister& list) {
  list.add(layer.input);
  Module& convolution = list.add(layer.convolution);
  convolution.kind = Module::Kind::kConvolution;
  convolution.shape = {layer.convolution.outputs(), 1, layer.convolution.inputs};
  list.add(layer.a_log);
  list.add(layer.dt_bias);
  list.add(layer.norm);
  list.add(layer.output);
}

LayerMemory memory_of(const DeltaNet& layer, const StackLoad& load, const TrainingMode& mode) {
  const double element = mode.plan.element_size();
  const double projected = element * layer.input.outputs();
  const double values = layer.value_heads * layer.value_dim;
  // What the tokens wrote and read. The twin keeps neither, and runs again.
  const double kept = runs_in_kernels(layer, mode.plan)
                          ? 2 * values * (mode.plan.is_cpu ? kFloatBytes : element)
                          : 0;
  return {load.path_tokens() * (projected + kept),
          load.path_tokens() * (projected + element * values + working_bytes(layer, mode))};
}

LayerProducts products_of(const DeltaNet& layer, std::int64_t tokens,
                          std::int64_t /*source_tokens*/) {
  // A token's key reads the state and writes it, and its query reads it.
  return {(layer.input.size() + layer.output.size()) * tokens,
          3.0 * tokens * layer.value_heads * layer.key_dim * layer.value_dim};
}

}  // namespace hone::arch
