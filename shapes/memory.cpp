#include "shapes/memory.h"

#include <algorithm>

namespace hone::shapes {
namespace {

constexpr std::int64_t kFloatSize = 4;

std::int64_t qkv_width(const ModelConfig& config) {
  return config.query_width() + 2 * config.key_width();
}

// What one block keeps of one token for the backward pass.
std::int64_t block_bytes(const ModelConfig& config, const LayoutRequest& request) {
  const std::int64_t values = 4 * config.hidden_size +
                              (config.qk_norm ? 2 : 1) * qkv_width(config) + config.query_width() +
                              3 * config.intermediate_size;
  // The twins also keep fp32 intermediates, and attention with dropout keeps its scores.
  const std::int64_t extra = request.has_kernels ? 0 : values * kFloatSize;
  const std::int64_t scores =
      config.attention_dropout > 0 ? 3 * kFloatSize * config.heads * request.longest_example : 0;
  return values * request.element_size + extra + scores;
}

}  // namespace

std::int64_t parameter_count(const ModelConfig& config) {
  const std::int64_t hidden = config.hidden_size;
  const bool gpt2 = config.assembly == Assembly::kGpt2;
  const std::int64_t norm = gpt2 ? 2 * hidden : hidden;
  const std::int64_t up_width = (gpt2 ? 1 : 2) * config.intermediate_size;
  const auto linear = [](std::int64_t in, std::int64_t out, bool bias) {
    return out * (in + (bias ? 1 : 0));
  };
  const std::int64_t block = linear(hidden, qkv_width(config), config.qkv_bias) +
                             linear(config.query_width(), hidden, config.output_bias) +
                             linear(hidden, up_width, config.mlp_bias) +
                             linear(config.intermediate_size, hidden, config.mlp_bias) + 2 * norm +
                             (config.qk_norm ? 2 * config.head_dim : 0);
  const std::int64_t table_rows =
      (config.tied_embeddings ? 1 : 2) * config.vocab_size + (config.rope ? 0 : config.context);
  return std::ssize(config.blocks) * block + table_rows * hidden + norm;
}

std::int64_t resident_bytes(std::int64_t frozen, std::int64_t trained, std::int64_t element_size) {
  const std::int64_t working_copy = element_size == kFloatSize ? 0 : element_size;
  return frozen * element_size + trained * (4 * kFloatSize + working_copy);
}

Layout plan_layout(const ModelConfig& config, const LayoutRequest& request) {
  // A fifth is left to the allocator's gaps and the libraries' workspaces.
  const std::int64_t budget = std::max<std::int64_t>(request.free_bytes, 0) / 5 * 4;
  const std::int64_t logit_bytes =
      config.vocab_size * (request.element_size + (request.has_kernels ? 0 : 3 * kFloatSize));
  // The twins are bound by memory traffic, and gain nothing from larger pieces.
  const std::int64_t most_rows = request.has_kernels ? 4096 : 512;
  const std::int64_t most_tokens = request.has_kernels ? 32768 : 4096;
  const std::int64_t rows = std::clamp<std::int64_t>(budget / 4 / logit_bytes, 64, most_rows);

  const auto tokens_that_fit = [&](bool recompute) {
    // Two more blocks' worth covers the gradients that are in flight.
    const std::int64_t blocks = std::ssize(config.blocks);
    const std::int64_t kept =
        recompute ? 2 * config.hidden_size * request.element_size : block_bytes(config, request);
    const std::int64_t per_token = blocks * kept + 2 * block_bytes(config, request);
    return std::max<std::int64_t>((budget - rows * logit_bytes) / per_token, 1);
  };
  const bool recompute =
      request.recompute.value_or(tokens_that_fit(false) < request.longest_example);
  return {std::min(tokens_that_fit(recompute), most_tokens), rows, recompute};
}

}  // namespace hone::shapes
