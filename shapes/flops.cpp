#include "shapes/flops.h"

#include <algorithm>
#include <array>

namespace hone::shapes {
namespace {

// The pairs of a query and a key that it sees.
double visible_pairs(std::int64_t tokens, std::int64_t window) {
  const auto rising = static_cast<double>(window > 0 ? std::min(tokens, window) : tokens);
  return rising * (rising + 1) / 2 + (static_cast<double>(tokens) - rising) * rising;
}

}  // namespace

Flops flops_of(const ModelConfig& config, std::int64_t tokens, std::int64_t labels,
               bool trains_every_weight) {
  const double per_weight = trains_every_weight ? 6 : 4;
  const std::int64_t mlp_matrices = config.assembly == Assembly::kGpt2 ? 2 : 3;
  const std::int64_t block_weights =
      config.hidden_size *
      (2 * config.query_width() + 2 * config.key_width() + mlp_matrices * config.intermediate_size);
  Flops flops{per_weight * block_weights * std::ssize(config.blocks) * tokens,
              per_weight * config.hidden_size * config.vocab_size * labels};
  for (const ModelConfig::Block& block : config.blocks) {
    // Two products forward, and four back.
    flops.head_and_attention += 12 * visible_pairs(tokens, block.window) * config.query_width();
  }
  return flops;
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

}  // namespace hone::shapes
