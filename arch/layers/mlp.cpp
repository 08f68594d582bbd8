#include "arch/layers/mlp.h"

namespace hone::arch {
namespace {

// For each of the values that `down` takes.
double kept_bytes(const Mlp& layer, const TrainingMode& mode) {
  const double element = mode.plan.element_size();
  const double mask = mode.mask_bytes(layer.dropout);
  if (layer.is_gated() && layer.activation == Activation::kSilu)
    return mask + (mode.plan.has(Kernel::kSwiglu) ? 2 * element : 3 * kFloatBytes);
  const bool is_fused = layer.activation == Activation::kGeluTanh && mode.plan.has(Kernel::kSwiglu);
  if (layer.is_gated()) return mask + (is_fused ? 2 : 3) * element;
  // ReLU keeps its output, which a trained `down` keeps anyway.
  const bool is_free = layer.activation == Activation::kRelu && layer.dropout.probability == 0 &&
                       mode.trains_weights;
  return is_free ? 0 : mask + element;
}

// The same of its gradients, beyond what has been freed by then.
double gradient_bytes(const Mlp& layer, const TrainingMode& mode) {
  const KernelPlan& plan = mode.plan;
  const double element = plan.element_size();
  // The twin's dropout draws a 32-bit number for each value, and scrambles it in another.
  const double drawn =
      mode.drops_inputs && !plan.has(Kernel::kDropout) ? 2 * kFloatBytes + element : 0;
  return drawn +
         (plan.has(Kernel::kSwiglu) ? element * (layer.is_gated() ? 2 : 1) : 2 * kFloatBytes);
}

}  // namespace

void list_modules(const Mlp& layer, const ModuleLister& list) {
  list.add(layer.up);
  list.add(layer.down);
}

LayerMemory memory_of(const Mlp& layer, const StackLoad& load, const TrainingMode& mode) {
  const double width = layer.down.inputs;
  const double states = 3.0 * mode.plan.element_size() * layer.up.inputs;
  return {load.tokens * width * kept_bytes(layer, mode),
          load.tokens * (width * gradient_bytes(layer, mode) + states)};
}

LayerProducts products_of(const Mlp& layer, std::int64_t tokens, std::int64_t /*source_tokens*/) {
  return {(layer.up.size() + layer.down.size()) * tokens};
}

}  // namespace hone::arch
