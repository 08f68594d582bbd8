#include "arch/plan/memory.h"

#include <algorithm>

#include "common/spec/resolve.h"

namespace hone::arch {
namespace {

using Role = ModuleShape::Role;
using Input = ModuleShape::Input;

constexpr double kFloat = 4;
// Attention that pads fills out its groups by about this much.
constexpr double kPadding = 1.1;

}  // namespace

void Pass::add(std::int64_t source_length, std::int64_t length, std::int64_t labelled,
               double times) {
  source_tokens += times * source_length;
  tokens += times * length;
  labels += times * labelled;
  source_pairs += times * source_length * source_length;
  pairs += times * length * length;
  cross_pairs += times * length * source_length;
}

MemoryModel::MemoryModel(ModelConfig config, const v1::JobSpec& spec,
                         const std::optional<LoraConfig>& lora, const KernelPlan& plan,
                         int zero_stage)
    : config_(std::move(config)),
      plan_(plan),
      trains_(spec::trains(spec)),
      trains_all_(!lora && is_trained_whole(spec, Component::kLanguage)),
      drops_inputs_(lora && lora->dropout > 0),
      zero_stage_(zero_stage),
      blocks_(config_.block_count()) {
  if (lora && lora->unties_embeddings()) config_.tied_embeddings = false;
  if (zero_stage == 3) {
    plan_.kernels.set(Kernel::kWideLora, false);
    plan_.margin = 0;
  }
  resident_ = count_resident(config_, spec, lora, plan_, zero_stage);
  count_kept(modules_of(config_), lora);
}

void MemoryModel::count_kept(const std::vector<ModuleShape>& modules,
                             const std::optional<LoraConfig>& lora) {
  const double element = plan_.element_size();
  bool input_is_kept = false;
  for (const ModuleShape& module : modules) {
    if (module.block == 0 || module.component != Component::kLanguage) continue;
    Block& block = blocks_[module.block - 1];
    if (module.role == Role::kNorm) {
      // The norms of heads count with attention.
      if (!module.path.ends_with("q_norm") && !module.path.ends_with("k_norm"))
        block.per_token += norm_bytes();
      continue;
    }
    const bool is_adapted = lora && lora->adapts(module.path, true);
    const bool crosses = module.input == Input::kEncoderOutput;
    if (is_adapted && plan_.margin == 0)
      (crosses ? block.per_source_token : block.per_token) += element * lora->rank;
    if (module.input == Input::kItsOwn) input_is_kept = false;
    if (crosses || !(trains_all_ || is_adapted) || std::exchange(input_is_kept, true)) continue;
    // FP8 keeps a trained weight's input as one byte a value.
    const bool in_fp8 = trains_all_ && plan_.has(Kernel::kFp8);
    block.per_token += (in_fp8 ? 1 : element) * (module.columns + plan_.margin);
  }
}

// With the mask of the dropout before it. The twins keep fp32 forms of its input, and of its output
// before the weight.
double MemoryModel::norm_bytes() const {
  const double mask = config_.residual_dropout > 0 && !plan_.has(Kernel::kDropout) ? 1 : 0;
  if (plan_.has(config_.has_layer_norms() ? Kernel::kLayerNorm : Kernel::kRmsNorm))
    return config_.hidden_size * (plan_.element_size() + mask);
  if (config_.has_layer_norms()) return config_.hidden_size * (kFloat + mask);
  return config_.hidden_size * (kFloat * (trains_all_ ? 2 : 1) + mask);
}

double MemoryModel::attention_bytes(double queries, double keys, double pairs, std::int64_t heads,
                                    bool crosses, std::int64_t window) const {
  const double element = plan_.element_size();
  const double wide = plan_.is_cpu ? kFloat : element;
  const double query = config_.query_width();
  const double key = config_.key_width();
  double head_norms = 0;
  if (config_.qk_norm) {
    head_norms = plan_.has(Kernel::kRope) ? element * (query + 2 * key)
                                          : kFloat * (query + key) * (trains_all_ ? 2 : 1);
  }
  const bool drops = config_.attention_dropout > 0;
  if (drops || (config_.positions == Positions::kRelative && !crosses)) {
    const double per_pair = kFloat + (drops ? wide + (plan_.has(Kernel::kDropout) ? 0 : 1) : 0);
    return queries * head_norms +
           kPadding *
               (kFloat * queries * query + (kFloat + wide) * keys * key + per_pair * heads * pairs);
  }
  const bool slides = window > 0 && pairs > window * queries;
  if (plan_.has(Kernel::kCpuAttention))
    return queries * (head_norms + element * query) + 2 * keys * element * key;
  const bool is_flash = plan_.has(Kernel::kFlashAttention);
  if (is_flash || (plan_.has(Kernel::kEfficientAttention) && !slides)) {
    // These keep their output, which the next layer counts if it keeps that very tensor.
    const bool shares_output = plan_.margin == 0 && !(trains_all_ && plan_.has(Kernel::kFp8));
    return queries * (head_norms + element * query * (shares_output ? 1 : 2)) +
           2 * keys * element * (is_flash ? key : query);
  }
  // One sequence at a time, with the keys repeated for each head, and its output. An unrotated
  // value is a view, which keeps the whole projection.
  const bool keeps_projection = config_.rope && !plan_.has(Kernel::kRope) && key == query &&
                                element == wide && !config_.qk_norm;
  const double masks = slides ? wide * pairs : 0;
  return queries * (head_norms + wide * query * (keeps_projection ? 4 : 2)) +
         2 * keys * wide * query + masks;
}

double MemoryModel::mlp_bytes(std::int64_t width) const {
  const double element = plan_.element_size();
  const bool drops = config_.activation_dropout > 0;
  const double mask = drops && !plan_.has(Kernel::kDropout) ? 1 : 0;
  if (config_.gated_mlp && config_.activation == Activation::kSilu)
    return width * (mask + (plan_.has(Kernel::kSwiglu) ? 2 * element : 3 * kFloat));
  // ReLU keeps its output, which the next layer may keep anyway.
  if (config_.activation == Activation::kRelu && !config_.gated_mlp && !drops && trains_all_)
    return 0;
  return width * (mask + element * (config_.gated_mlp ? 3 : 1));
}

double MemoryModel::kept_by(std::size_t block, const Pass& pass) const {
  const Block& linear = blocks_[block];
  if (encodes(block)) {
    return pass.source_tokens * (linear.per_token + mlp_bytes(config_.encoder->intermediate_size)) +
           attention_bytes(pass.source_tokens, pass.source_tokens, pass.source_pairs,
                           config_.encoder->heads, false);
  }
  const std::int64_t window =
      config_.blocks[block - (config_.encoder ? config_.encoder->blocks : 0)].window;
  const double own =
      pass.tokens * (linear.per_token + mlp_bytes(config_.intermediate_size)) +
      attention_bytes(pass.tokens, pass.tokens, pass.pairs, config_.heads, false, window);
  if (!config_.encoder) return own;
  return own + pass.source_tokens * linear.per_source_token +
         attention_bytes(pass.tokens, pass.source_tokens, pass.cross_pairs, config_.heads, true);
}

// The gradients within its MLP, beyond what has been let go by then.
double MemoryModel::passing_in(std::size_t block, const Pass& pass) const {
  const double width =
      encodes(block) ? config_.encoder->intermediate_size : config_.intermediate_size;
  const double element = plan_.element_size();
  // The twin's dropout draws a 32-bit number for each value, and scrambles it in another.
  const double drawn = drops_inputs_ && !plan_.has(Kernel::kDropout) ? 2 * kFloat + element : 0;
  const double per_value =
      drawn + (plan_.has(Kernel::kSwiglu) ? element * (config_.gated_mlp ? 2 : 1) : 2 * kFloat);
  return resident_.matrix_copy + (encodes(block) ? pass.source_tokens : pass.tokens) *
                                     (per_value * width + 3 * element * config_.hidden_size);
}

std::pair<double, double> MemoryModel::of_images(const Layout& layout, const Pass& pass) const {
  if (pass.tiles == 0) return {0, 0};
  const Vision& vision = *config_.vision;
  const Tower& tower = vision.tower;
  const double element = plan_.element_size();
  const double tokens = pass.tiles * tower.tokens();
  const double state = element * tower.hidden_size;
  const double wide = element * tower.intermediate_size;
  const double pixels = pass.tiles * 3 * tower.tile_size * tower.tile_size;
  // The pixels and the projector's inputs and states.
  double kept = pixels + tokens * element * (vision.feature_width() + 2 * config_.hidden_size);
  if (!trains_ || !resident_.trains_tower) {
    // A CPU takes one image at a time through a block.
    const double at_once = plan_.is_cpu ? std::min(tokens, 5.0 * tower.tokens()) : tokens;
    return {kept, 2 * tokens * state + std::max(2 * kFloat * pixels, at_once * 3 * (state + wide))};
  }
  const double normed = plan_.has(Kernel::kLayerNorm) ? state : kFloat * tower.hidden_size;
  const double attended = plan_.is_cpu ? kFloat * tower.hidden_size : state;
  const double block = tokens * (2 * normed + 3 * state + 4 * attended +
                                 wide * (tower.activation == Activation::kQuickGelu ? 3 : 2));
  const bool recomputes = layout.recomputed_blocks > 0;
  kept += element * pixels + vision.used_blocks() * (recomputes ? tokens * state : block);
  return {kept, (recomputes ? block : 0) + 2 * tokens * wide};
}

double MemoryModel::bytes_per_logit_row() const {
  const double element = plan_.element_size();
  if (plan_.has(Kernel::kCrossEntropy)) return config_.vocab_size * element;
  return config_.vocab_size * (element + (element < kFloat ? 2 : 1) * kFloat);
}

double MemoryModel::passing_in_head(const Layout& layout, const Pass& pass) const {
  const double element = plan_.element_size();
  const double rows = std::min<double>(layout.rows_per_head_chunk, pass.labels);
  double logits = rows * bytes_per_logit_row();
  if (plan_.widens_products() && element < kFloat)
    logits = std::max(
        logits, config_.vocab_size * (kFloat * config_.hidden_size + rows * (kFloat + element)));
  // The labelled states, and their gradients.
  return logits + 2 * pass.labels * element * config_.hidden_size;
}

MemoryUse MemoryModel::use(const Layout& layout, const Pass& pass) const {
  const double state = static_cast<double>(plan_.element_size()) * config_.hidden_size;
  double kept = 0;
  double on_host = 0;
  double peak = 0;
  double kept_at_peak = 0;
  const auto reach = [&](double passing) {
    if (kept + passing <= peak) return;
    peak = kept + passing;
    kept_at_peak = kept;
  };
  reach(resident_.update_workspace);
  const auto [of_tower, in_tower] = of_images(layout, pass);
  kept += of_tower;
  reach(in_tower);
  for (std::size_t block = 0; block < blocks_.size(); ++block) {
    if (config_.encoder && block == config_.encoder->blocks)
      kept += pass.source_tokens * (norm_bytes() + state);
    const double whole = kept_by(block, pass);
    if (trains_ && std::cmp_greater_equal(block, layout.recomputed_blocks)) {
      kept += whole;
      reach(passing_in(block, pass));
      continue;
    }
    if (trains_)
      (layout.inputs_on_host ? on_host : kept) +=
          state * (encodes(block) ? pass.source_tokens : pass.tokens);
    reach(whole + (trains_ ? passing_in(block, pass) : resident_.matrix_copy));
  }
  kept += pass.tokens * norm_bytes();
  reach(passing_in_head(layout, pass));

  // Far beyond any device, and within the range of the sum.
  constexpr double kMost = 1e18;
  const auto bytes = [&](double count) {
    return static_cast<std::int64_t>(std::min(count, kMost));
  };
  return {.frozen_weights = bytes(resident_.frozen_weights),
          .trained_weights = bytes(resident_.trained_weights),
          .gradients = bytes(resident_.gradients),
          .optimizer = bytes(resident_.optimizer),
          .activations = bytes(kept_at_peak),
          .workspace = bytes(peak - kept_at_peak + resident_.exchanged),
          .on_host = bytes(on_host + resident_.on_host)};
}

}  // namespace hone::arch
