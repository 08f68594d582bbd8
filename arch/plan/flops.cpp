#include "arch/plan/flops.h"

#include <algorithm>
#include <array>

namespace hone::arch {
namespace {

// The pairs of a query and a key that it sees.
double visible_pairs(std::int64_t tokens, std::int64_t window) {
  const auto rising = static_cast<double>(window > 0 ? std::min(tokens, window) : tokens);
  return rising * (rising + 1) / 2 + (static_cast<double>(tokens) - rising) * rising;
}

}  // namespace

Flops flops_of(const ModelConfig& config, std::int64_t tokens, std::int64_t labels,
               bool trains_every_weight, std::int64_t source_tokens) {
  const double per_weight = trains_every_weight ? 6 : 4;
  // Two products forward, and four back.
  const double per_pair = 12.0 * config.query_width();
  const auto block_weights = [&](std::int64_t intermediate_size) {
    return config.hidden_size * (2 * config.query_width() + 2 * config.key_width() +
                                 (config.gated_mlp ? 3 : 2) * intermediate_size);
  };
  const auto blocks = static_cast<double>(config.blocks.size());
  Flops flops{per_weight * block_weights(config.intermediate_size) * blocks * tokens,
              per_weight * config.hidden_size * config.vocab_size * labels};
  for (const ModelConfig::Block& block : config.blocks)
    flops.head_and_attention += per_pair * visible_pairs(tokens, block.window);
  if (!config.encoder) return flops;

  const auto encoder_blocks = static_cast<double>(config.encoder->blocks);
  flops.block_products +=
      per_weight *
      (block_weights(config.encoder->intermediate_size) * encoder_blocks * source_tokens +
       2 * config.hidden_size * config.query_width() * blocks * (tokens + source_tokens));
  flops.head_and_attention +=
      per_pair * source_tokens * (encoder_blocks * source_tokens + blocks * tokens);
  return flops;
}

double flops_of_tile(const ModelConfig& config, bool trains_tower) {
  const Vision& vision = *config.vision;
  const Tower& tower = vision.tower;
  const double per_block =
      tower.hidden_size *
      (4.0 * tower.hidden_size + 2.0 * tower.intermediate_size + 2.0 * tower.tokens());
  const double in_tower =
      per_block * vision.used_blocks() + tower.hidden_size * tower.patch_values();
  const double in_projector =
      static_cast<double>(config.hidden_size) * (vision.feature_width() + config.hidden_size);
  return tower.tokens() * (6 * ((trains_tower ? in_tower : 0) + in_projector));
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
