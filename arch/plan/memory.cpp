#include "arch/plan/memory.h"

#include <algorithm>

#include "arch/dropouts.h"
#include "arch/plan/images.h"
#include "common/spec/resolve.h"

namespace hone::arch {
namespace {

// The norms of a sublayer, and the mask of its dropout, for each token.
double bytes_around(const Sublayer& sublayer, std::int64_t width, const TrainingMode& mode) {
  double bytes = width * mode.mask_bytes(sublayer.dropout);
  for (const auto* norm : {&sublayer.before, &sublayer.after, &sublayer.after_sum}) {
    if (*norm) bytes += mode.norm_bytes(**norm);
  }
  return bytes;
}

StackLoad load_on(const Stack& stack, const PassSize& pass) {
  if (stack.role == Role::kEncoder) return {pass.source_tokens, pass.source_pairs};
  return {pass.tokens, pass.pairs, pass.source_tokens, pass.cross_pairs, pass.shared_tokens};
}

}  // namespace

void PassSize::add(std::int64_t source_length, std::int64_t length, std::int64_t labelled,
                   double times) {
  source_tokens += times * source_length;
  tokens += times * length;
  labels += times * labelled;
  source_pairs += times * source_length * source_length;
  pairs += times * length * length;
  cross_pairs += times * length * source_length;
}

void PassSize::add_branch(std::int64_t shared, std::int64_t length, std::int64_t labelled) {
  labels += labelled;
  if (shared == length) return;
  tokens += length - shared;
  shared_tokens += shared;
  pairs += static_cast<double>(length - shared) * length;
}

MemoryModel::MemoryModel(Architecture model, const v1::JobSpec& spec,
                         const std::optional<LoraConfig>& lora, const KernelPlan& plan,
                         int zero_stage, const v1::Summary& summary)
    : sharing_(Sharing::of_job(spec, model, lora)),
      model_(spec::applies_dropout(spec) ? std::move(model) : without_dropout(std::move(model))),
      mode_{plan, !lora && is_trained_whole(spec, Role::kDecoder),
            lora && lora->dropout > 0 && spec::applies_dropout(spec)},
      trains_(spec::trains(spec)),
      trains_tower_(trains_ && trained_roles(model_, spec, lora).contains(Role::kTower)),
      zero_stage_(zero_stage),
      has_teacher_(spec.has_teacher_model_name_or_path()) {
  if (lora && lora->unties_embeddings(model_)) model_.head.is_tied = false;
  if (zero_stage == 3) {
    mode_.plan.kernels.set(Kernel::kWideLora, false);
    mode_.plan.margin = 0;
  }
  for (const Stack& stack : model_.stacks) {
    if (is_text(stack.role)) units_[stack.role] = units_of(model_, stack);
  }
  resident_ = count_resident(model_, spec, lora, mode_.plan, zero_stage);
  const auto& frozen =
      plan.dtype == Dtype::kFp32 ? summary.frozen_in_fp32() : summary.frozen_in_half();
  resident_.frozen_weights += static_cast<double>(frozen.weight_bytes());
  frozen_token_bytes_ = static_cast<double>(frozen.token_bytes());
  for (const Module& module : modules_of(model_)) {
    inputs_.resize(std::max(inputs_.size(), module.unit + 1));
    if (module.is_product() && module.in_text_block()) count_inputs(module, lora);
    if (module.kind != Module::Kind::kExperts || !lora || !lora->adapts(module)) continue;
    const Module::Part& stack = module.parts.front();
    (stack.path.ends_with("down_proj") ? mode_.down_rank : mode_.gate_up_rank) =
        lora->term_for(module, stack).rank;
  }
}

void MemoryModel::count_inputs(const Module& linear, const std::optional<LoraConfig>& lora) {
  const double element = plan().element_size();
  KeptInputs& kept = inputs_[linear.unit];
  double& per_token = linear.reads_source ? kept.per_source_token : kept.per_token;
  int adapted = 0;
  double outputs = 0;
  for (const Module::Part& part : linear.parts) {
    outputs += part.rows;
    if (!lora || !lora->adapts(linear, part)) continue;
    ++adapted;
    if (plan().margin == 0) per_token += element * lora->term_for(linear, part).rank;
    // Under dropout, DoRA keeps each part's own input, and its product with that.
    if (lora->is_dora && mode_.drops_inputs) per_token += element * (linear.columns + part.rows);
  }
  if (adapted > 0 && lora->is_dora && !mode_.drops_inputs) per_token += element * outputs;
  // The encoder's output is counted once, for all blocks.
  if (linear.reads_source || (!mode_.trains_weights && adapted == 0)) return;
  // FP8 keeps a trained weight's input as one byte a value.
  const bool in_fp8 = mode_.trains_weights && plan().has(Kernel::kFp8);
  kept.per_token += (in_fp8 ? 1 : element) * (linear.columns + plan().margin);
}

LayerMemory MemoryModel::of_block(const Stack& stack, std::size_t index,
                                  const StackLoad& load) const {
  const KeptInputs& inputs = inputs_[units_.at(stack.role).blocks[index]];
  LayerMemory total{load.tokens * inputs.per_token + load.source_tokens * inputs.per_source_token};
  for (const Sublayer& sublayer : stack.blocks[index].sublayers) {
    const LayerMemory own =
        std::visit([&](const auto& op) { return memory_of(op, load, mode_); }, sublayer.op);
    total.kept += own.kept + load.tokens * bytes_around(sublayer, stack.width(), mode_);
    total.temporary = std::max(total.temporary, own.temporary);
  }
  return total;
}

double MemoryModel::bytes_per_logit_row() const {
  const double element = plan().element_size();
  if (has_teacher_) return 2 * element * model_.head_outputs();
  if (plan().has(Kernel::kCrossEntropy)) return model_.head_outputs() * element;
  return model_.head_outputs() * (element + (element < kFloatBytes ? 2 : 1) * kFloatBytes);
}

double MemoryModel::temporary_in_head(const Layout& layout, const PassSize& pass) const {
  const double element = plan().element_size();
  const double rows = std::min<double>(layout.rows_per_head_chunk, pass.labels);
  double logits = rows * bytes_per_logit_row();
  if (plan().widens_products() && element < kFloatBytes)
    logits = std::max(logits, model_.head_outputs() * (kFloatBytes * model_.decoder().width() +
                                                       rows * (kFloatBytes + element)));
  // The labelled states, and their gradients.
  return logits + 2 * pass.labels * element * model_.decoder().width();
}

MemoryUse MemoryModel::use(const Layout& layout, const PassSize& pass) const {
  double kept = 0;
  double on_host = 0;
  double peak = 0;
  double kept_at_peak = 0;
  const auto reach = [&](double temporary) {
    if (kept + temporary <= peak) return;
    peak = kept + temporary;
    kept_at_peak = kept;
  };
  reach(resident_.update_workspace);
  reach(pass.tokens * frozen_token_bytes_);
  const LayerMemory images = memory_of_images(
      model_, mode_, {pass.images, trains_, trains_tower_, layout.recomputed_blocks > 0});
  kept += images.kept;
  reach(images.temporary);
  std::int64_t blocks_run = 0;
  for (const Stack& stack : model_.stacks) {
    if (!is_text(stack.role)) continue;
    const StackLoad load = load_on(stack, pass);
    const double states = load.tokens * plan().element_size() * stack.width();
    if (const auto& inputs = stack.text_input().layer_inputs) {
      // They last throughout. Their norm keeps as much again, if a gradient reaches it.
      kept += load.tokens * plan().element_size() * inputs->table.width * (trains_ ? 2 : 1);
    }
    for (std::size_t index = 0; index < stack.blocks.size(); ++index) {
      const LayerMemory block = of_block(stack, index, load);
      const double temporary = resident_.matrix_copy + (trains_ ? block.temporary : 0);
      if (trains_ && blocks_run++ >= layout.recomputed_blocks) {
        kept += block.kept;
        reach(temporary);
        continue;
      }
      if (trains_) (layout.inputs_on_host ? on_host : kept) += states;
      reach(block.kept + temporary);
    }
    // Outside its blocks, a stack has a norm and a dropout as each sublayer has.
    kept += load.tokens * bytes_around(stack.blocks.back().sublayers.back(), stack.width(), mode_);
    if (stack.role == Role::kEncoder) kept += states;
  }
  if (has_teacher_) reach(pass.tokens * frozen_token_bytes_);
  reach(temporary_in_head(layout, pass));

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

MemoryUse MemoryModel::use(const GenerationLimits& load) const {
  const GenerationCosts costs(model_, plan());
  MemoryUse use = this->use({1, 1}, {});
  use.activations = std::llround(costs.of({0, 0, load.cached_tokens}));
  use.workspace = std::llround(costs.of({load.tokens_per_pass, load.sequences, 0}) +
                               resident_.matrix_copy + resident_.exchanged);
  return use;
}

}  // namespace hone::arch
