#include "arch/plan/generation.h"

#include <algorithm>

namespace hone::arch {

GenerationCosts::GenerationCosts(const Architecture& model, const KernelPlan& plan) {
  const double element = plan.element_size();
  const Stack& decoder = model.decoder();
  const TrainingMode mode{plan};
  for (const Block& block : decoder.blocks) {
    for (const Sublayer& sublayer : block.sublayers) {
      const LayerMemory layer = std::visit(
          [&](const auto& op) { return memory_of(op, StackLoad{1, 1, 1, 1}, mode); }, sublayer.op);
      // Beside what a layer makes, there are the residual stream, its norm and the layer's result.
      token_in_pass =
          std::max(token_in_pass, layer.kept + layer.temporary + 4 * element * decoder.width());
    }
  }
  sequence = model.vocab_size() * (kFloatBytes + (element < kFloatBytes ? element : 0));
  for_each_op<DeltaNet>(decoder, [&](const DeltaNet& layer) {
    sequence += kFloatBytes * layer.value_heads * layer.key_dim * layer.value_dim;
  });
  for_each_op<Attention>(decoder, [&](const Attention& layer) {
    if (!layer.borrows_keys) cached_token += 2 * element * layer.key_width();
  });
  for_each_op<CrossAttention>(decoder, [&](const CrossAttention& layer) {
    cached_token += 2 * element * layer.heads * layer.head_dim;
  });
}

GenerationLimits GenerationCosts::within(double bytes, std::int64_t most_tokens,
                                         std::int64_t most_sequences) const {
  const auto count = [](double room, double each, std::int64_t most) {
    return static_cast<std::int64_t>(std::clamp<double>(room / std::max(each, 1.0), 1, most));
  };
  GenerationLimits limits{count(bytes / 4, token_in_pass, most_tokens),
                          count(bytes / 4, sequence, most_sequences), 0};
  // A layer's entry is there twice while it grows.
  constexpr double kUsable = 0.9;
  limits.cached_tokens = count(kUsable * (bytes - of(limits)), cached_token, INT32_MAX / 2);
  return limits;
}

}  // namespace hone::arch
