#include "arch/plan/flops.h"

#include <algorithm>
#include <array>

#include "arch/plan/images.h"

namespace hone::arch {
namespace {

// A multiplication and its addition are two operations. The backward pass makes the gradients of
// both factors, except that a frozen weight needs none.
constexpr double kPerTrainedProduct = 6;
constexpr double kPerFrozenProduct = 4;

LayerProducts products_in(const Stack& stack, std::int64_t tokens, std::int64_t source_tokens) {
  LayerProducts total;
  for (const Block& block : stack.blocks) {
    for (const Sublayer& sublayer : block.sublayers) {
      const LayerProducts own = std::visit(
          [&](const auto& op) { return products_of(op, tokens, source_tokens); }, sublayer.op);
      total.with_weights += own.with_weights;
      total.between_states += own.between_states;
    }
  }
  return total;
}

}  // namespace

Flops flops_of(const Architecture& model, std::int64_t tokens, std::int64_t labels,
               bool trains_every_weight, std::int64_t source_tokens) {
  const double per_weight = trains_every_weight ? kPerTrainedProduct : kPerFrozenProduct;
  Flops flops{0, per_weight * model.decoder().width() * model.vocab_size() * labels};
  for (const Stack& stack : model.stacks) {
    if (!is_text(stack.role)) continue;
    const LayerProducts products =
        products_in(stack, stack.role == Role::kEncoder ? source_tokens : tokens, source_tokens);
    flops.block_products += per_weight * products.with_weights;
    flops.head_and_attention += kPerTrainedProduct * products.between_states;
  }
  return flops;
}

double flops_of_image(const Architecture& model, const ImageLayout& image, bool trains_towers) {
  return kPerTrainedProduct * products_of_image(model, image, trains_towers);
}

std::optional<double> peak_flops_of(const std::string& card) {
  using Entry = std::pair<const char*, double>;
  // In TFLOP/s. A name comes before any that is part of it.
  constexpr std::array kCards = {Entry("H100 PCIe", 756), Entry("H100 NVL", 835),
                                 Entry("H200 NVL", 835),  Entry("H100", 989),
                                 Entry("H200", 989),      Entry("NVIDIA B200", 2250),
                                 Entry("A100-", 312),     Entry("A100 ", 312),
                                 Entry("L40S", 362),      Entry("RTX 4090", 165.2)};
  if (card.find("MIG") != std::string::npos || card.find("Laptop") != std::string::npos)
    return std::nullopt;
  for (const auto& [name, teraflops] : kCards) {
    if (card.find(name) != std::string::npos) return teraflops * 1e12;
  }
  return std::nullopt;
}

}  // namespace hone::arch
