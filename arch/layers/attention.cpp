#include "arch/layers/attention.h"

#include <algorithm>

namespace hone::arch {
namespace {

// Attention that pads its sequences fills out its groups by about this much.
constexpr double kPadding = 1.1;

// The pairs of a query and a key that it sees, under a causal mask.
double visible_pairs(std::int64_t tokens, std::int64_t window) {
  const auto rising = static_cast<double>(window > 0 ? std::min(tokens, window) : tokens);
  return rising * (rising + 1) / 2 + (static_cast<double>(tokens) - rising) * rising;
}

// It follows worker/ops/rope.cpp.
bool rotates_in_kernel(const Attention& layer, const KernelPlan& plan) {
  const std::int64_t turned = layer.rope ? layer.rope->rotated_width() : 0;
  return plan.has(Kernel::kRope) && (layer.rope || layer.norms_each_head()) &&
         layer.head_dim % 16 == 0 && layer.head_dim <= 512 && turned % 16 == 0;
}

// For each token.
double qk_norm_bytes(const Attention& layer, const TrainingMode& mode) {
  if (!layer.qk_norms) return 0;
  if (!layer.norms_each_head())
    return mode.norm_bytes(layer.qk_norms->query) + mode.norm_bytes(layer.qk_norms->key);
  const double query = layer.query_width();
  const double key = layer.key_width();
  if (rotates_in_kernel(layer, mode.plan)) return mode.plan.element_size() * layer.qkv.outputs();
  return kFloatBytes * ((query + (layer.borrows_keys ? 0 : key)) * (mode.trains_weights ? 2 : 1) +
                        (layer.norms_values ? key : 0));
}

// For each token: the gate on the output, and what it multiplies.
double gate_bytes(const Attention& layer, const KernelPlan& plan) {
  if (!layer.has_gate) return 0;
  return 2.0 * layer.query_width() *
         (plan.has(Kernel::kSwiglu) ? plan.element_size() : kFloatBytes);
}

// It follows the choice of path in worker/ops/attention.cpp.
LayerMemory attention_bytes(const Attention& layer, double queries, double keys, double pairs,
                            const TrainingMode& mode, double shared_keys = 0) {
  const KernelPlan& plan = mode.plan;
  const double element = plan.element_size();
  const double wide = plan.is_cpu ? kFloatBytes : element;
  const double query = layer.query_width();
  const double key = layer.key_width();
  const bool drops = layer.dropout.probability > 0;
  const bool caps = layer.soft_cap > 0;
  const bool is_basic = !caps && !layer.sinks;
  const bool slides = layer.window > 0 && pairs > layer.window * queries;
  const bool is_flash = plan.has(Kernel::kFlashAttention) && !caps && layer.head_dim <= 256;
  const bool is_efficient =
      plan.has(Kernel::kEfficientAttention) && !is_flash && is_basic && !slides && shared_keys == 0;
  const bool is_fused = is_flash || is_efficient || plan.has(Kernel::kTiledAttention);
  if (drops || layer.has_relative_bias ||
      !(is_basic || is_fused || plan.has(Kernel::kCpuAttention))) {
    // The softmax, the cap's tanh, and the weights once more if they are dropped or narrowed.
    const double per_pair = kFloatBytes * (caps ? 2 : 1) +
                            (drops || wide != kFloatBytes ? wide : 0) +
                            mode.mask_bytes(layer.dropout);
    return {kPadding *
            (kFloatBytes * queries * query + (kFloatBytes + wide) * (keys + shared_keys) * key +
             per_pair * layer.heads * pairs)};
  }
  if (plan.has(Kernel::kCpuAttention)) return {element * (queries * query + 2 * keys * key)};

  if (is_fused) {
    // These keep their output, which the next layer counts if it keeps that very tensor.
    const bool shares_output = plan.margin == 0 && !(mode.trains_weights && plan.has(Kernel::kFp8));
    // Shared keys and values are gathered for each sequence, and have gradients there.
    const double gathered = shared_keys > 0 ? 4 * element * (keys + shared_keys) * key : 0;
    return {element * (queries * query * (shares_output ? 1 : 2) +
                       2 * keys * (is_efficient ? query : key)),
            gathered};
  }
  // One sequence at a time, with the keys repeated for each head, and its output. An unrotated
  // value is a view, which keeps the whole projection.
  const bool keeps_projection = layer.rope && !rotates_in_kernel(layer, plan) && key == query &&
                                element == wide && !layer.norms_each_head();
  const double masks = slides || shared_keys > 0 ? wide * pairs : 0;
  return {wide * query * (queries * (keeps_projection ? 4 : 2) + 2 * (keys + shared_keys)) + masks};
}

}  // namespace

void list_modules(const Attention& layer, const ModuleLister& list) {
  if (layer.qk_norms) {
    list.add(layer.qk_norms->query);
    if (!layer.borrows_keys) list.add(layer.qk_norms->key);
  }
  list.add(layer.qkv);
  if (layer.sinks) list.add(*layer.sinks);
  list.add(layer.output);
}

void list_modules(const CrossAttention& layer, const ModuleLister& list) {
  list.add(layer.query);
  list.add(layer.key_value).reads_source = true;
  list.add(layer.output);
}

LayerMemory memory_of(const Attention& layer, const StackLoad& load, const TrainingMode& mode) {
  LayerMemory memory =
      attention_bytes(layer, load.tokens, load.tokens, load.pairs, mode, load.shared_tokens);
  memory.kept += load.tokens * (qk_norm_bytes(layer, mode) + gate_bytes(layer, mode.plan));
  return memory;
}

LayerMemory memory_of(const CrossAttention& layer, const StackLoad& load,
                      const TrainingMode& mode) {
  const Attention alike{.heads = layer.heads,
                        .kv_heads = layer.heads,
                        .head_dim = layer.head_dim,
                        .dropout = {.probability = layer.dropout.probability}};
  return attention_bytes(alike, load.tokens, load.source_tokens, load.source_pairs, mode);
}

LayerProducts products_of(const Attention& layer, std::int64_t tokens,
                          std::int64_t /*source_tokens*/) {
  const double pairs =
      layer.causal ? visible_pairs(tokens, layer.window) : static_cast<double>(tokens) * tokens;
  return {(layer.qkv.size() + layer.output.size()) * tokens, 2 * pairs * layer.query_width()};
}

LayerProducts products_of(const CrossAttention& layer, std::int64_t tokens,
                          std::int64_t source_tokens) {
  return {
      (layer.query.size() + layer.output.size()) * tokens + layer.key_value.size() * source_tokens,
      2.0 * tokens * source_tokens * layer.heads * layer.head_dim};
}

}  // namespace hone::arch
