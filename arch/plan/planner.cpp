#include "arch/plan/planner.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>

#include "common/base/jobs.h"
#include "common/spec/adapters.h"
#include "common/spec/ranks.h"
#include "common/spec/resolve.h"

namespace hone::arch {
namespace {

constexpr std::int64_t kFewestRows = 32;
// What a plan leaves free: a share for its own error and the allocator's gaps, and room for the
// libraries' workspaces and a driver's context.
constexpr double kUsableShare = 0.92;

std::int64_t reserved_on(const KernelPlan& plan) { return plan.is_cpu ? 2 << 20 : kContextBytes; }

struct Change {
  std::string settings;
  std::function<void(v1::JobSpec&)> apply;
};

std::vector<Change> ways_to_save(const Architecture& model, const v1::JobSpec& spec) {
  const bool trains_all = is_trained_whole(spec, Role::kDecoder) && !spec::uses_lora(spec);
  const std::string lora = trains_all ? "lora_r: 16, " : "";
  const auto to_lora = [=](v1::JobSpec& s) {
    if (trains_all) s.set_lora_r(16);
  };
  std::vector<Change> changes;
  if (spec.gradient_checkpointing() == "false")
    changes.emplace_back("gradient_checkpointing: auto",
                         [](auto& s) { s.clear_gradient_checkpointing(); });
  if (spec.has_zero_stage() && spec.num_processes() > 1)
    changes.emplace_back("zero_stage: null", [](auto& s) { s.clear_zero_stage(); });
  if (trains_all && spec.num_processes() > 1 && !spec.offload_optimizer())
    changes.emplace_back("offload_optimizer: true", [](auto& s) { s.set_offload_optimizer(true); });
  if (trains_all) {
    for (const std::string name : {"adamw_8bit", "adafactor"}) {
      changes.emplace_back("optim: " + name, [=](auto& s) {
        s.set_optim(name);
        s.clear_optim_args();
        s.clear_zero_stage();
      });
    }
    changes.emplace_back("lora_r: 16", to_lora);
  }
  const bool may_quantise = !spec::quantises(spec) && !model.stored_in_4_bits &&
                            spec.dtype() != "fp8" && !spec.freeze_language_model();
  const bool may_halve = spec.dtype() == "auto" || spec.dtype() == "fp32";
  for (const auto& [quantises, halves] :
       {std::pair(false, true), std::pair(true, false), std::pair(true, true)}) {
    if ((quantises && !may_quantise) || (halves && !may_halve)) continue;
    const std::string keys =
        lora + (quantises ? "load_in_4bit: true, " : "") + (halves ? "dtype: bf16, " : "");
    changes.emplace_back(keys.substr(0, keys.size() - 2),
                         [=, quantises = quantises, halves = halves](auto& s) {
                           to_lora(s);
                           if (quantises) s.set_load_in_4bit(true);
                           if (halves) s.set_dtype("bf16");
                         });
  }
  return changes;
}

}  // namespace

Planner::Planner(const MemoryModel& model, const v1::JobSpec& spec, const v1::Summary& rows)
    : model_(model),
      spec_(spec),
      source_(rows.longest_source()),
      target_(source_ > 0 ? rows.longest_target() : rows.longest_example()),
      longest_(std::max<std::int64_t>(source_ + target_, 1)),
      tiles_per_token_(rows.tiles_per_token()) {}

std::int64_t Planner::peak(const Layout& layout) const {
  PassSize pass;
  pass.add(source_, target_, target_,
           std::max(static_cast<double>(layout.tokens_per_pass) / longest_, 1.0));
  pass.images = {pass.tokens * tiles_per_token_, longest_ * tiles_per_token_, pass.tokens};
  const std::int64_t to_write_one =
      spec::samples_answers(spec_) ? model_.use(GenerationLimits{1, 1, longest_}).total() : 0;
  return std::max(model_.use(layout, pass).total(), to_write_one);
}

GenerationLimits Planner::plan_generation(const Layout& layout, std::int64_t device_bytes,
                                          int retries) const {
  const KernelPlan& kernels = model_.plan();
  const double room = kUsableShare * (device_bytes - reserved_on(kernels)) -
                      model_.use(GenerationLimits{0, 0, 0}).total();
  GenerationLimits limits =
      GenerationCosts(model_.architecture(), kernels)
          .within(std::ldexp(room, -retries), layout.tokens_per_pass, kernels.is_cpu ? 256 : 1024);
  limits.shares_prefixes = spec_.share_prefixes();
  return limits;
}

std::int64_t Planner::most_recomputed() const {
  return spec_.gradient_checkpointing() == "false" || !spec::trains(spec_)
             ? 0
             : model_.architecture().text_block_count();
}

Layout Planner::plan(std::int64_t device_bytes) const {
  const KernelPlan& kernels = model_.plan();
  const double budget = kUsableShare * (device_bytes - reserved_on(kernels));
  const auto fits = [&](const Layout& layout) { return peak(layout) <= budget; };
  // A CPU and the twins are bound by memory traffic, and gain nothing from larger pieces.
  const bool likes_large = !kernels.is_cpu && kernels.has(Kernel::kCrossEntropy);
  const double most_rows = likes_large ? 4096 : 512;
  const std::int64_t most_tokens = likes_large ? 32768 : 4096;
  const double free = budget - model_.use({1, 1}, {}).resident();

  Layout layout{
      .tokens_per_pass = std::min(longest_, most_tokens),
      .rows_per_head_chunk = static_cast<std::int64_t>(
          std::clamp<double>(free / 4 / model_.bytes_per_logit_row(), kFewestRows, most_rows)),
      .recomputed_blocks = spec_.gradient_checkpointing() == "true" ? most_recomputed() : 0,
      .sharing = model_.sharing()};
  while (!fits(layout) && layout.recomputed_blocks < most_recomputed()) ++layout.recomputed_blocks;
  layout.inputs_on_host = !fits(layout) && may_use_host();
  while (!fits(layout) && layout.rows_per_head_chunk > kFewestRows)
    layout.rows_per_head_chunk = std::max(layout.rows_per_head_chunk / 2, kFewestRows);

  for (std::int64_t too_many = most_tokens + 1; too_many - layout.tokens_per_pass > 1;) {
    Layout larger = layout;
    larger.tokens_per_pass = std::midpoint(layout.tokens_per_pass, too_many);
    (fits(larger) ? layout.tokens_per_pass : too_many) = larger.tokens_per_pass;
  }
  if (spec_.has_max_tokens_per_pass()) layout.tokens_per_pass = spec_.max_tokens_per_pass();
  return layout;
}

std::int64_t Planner::least_device_bytes() const {
  const Layout leanest{1, kFewestRows, most_recomputed(), may_use_host()};
  return static_cast<std::int64_t>(peak(leanest) / kUsableShare) + 1 + reserved_on(model_.plan());
}

std::optional<Layout> Planner::shrink(Layout layout, std::int64_t tokens,
                                      std::int64_t longest) const {
  if (const std::int64_t tried = std::min(layout.tokens_per_pass, tokens); tried > longest) {
    layout.tokens_per_pass = std::max(tried / 2, longest);
  } else if (const std::int64_t kept = most_recomputed() - layout.recomputed_blocks; kept > 0) {
    layout.recomputed_blocks += (kept + 1) / 2;
  } else if (const std::int64_t rows = std::min(layout.rows_per_head_chunk, longest);
             rows > kFewestRows) {
    layout.rows_per_head_chunk = std::max(rows / 4, kFewestRows);
  } else if (!may_use_host() || std::exchange(layout.inputs_on_host, true)) {
    return std::nullopt;
  }
  return layout;
}

MemoryModel choose_stage(const JobTraits& job, const KernelPlan& plan, const v1::Summary& rows,
                         std::int64_t device_bytes) {
  std::vector<MemoryModel> models;
  for (const int stage : spec::usable_stages(job.spec))
    models.emplace_back(job.model, job.spec, job.lora, plan, stage, rows);
  return *std::ranges::min_element(models, {}, [&](const MemoryModel& model) {
    return std::max(Planner(model, job.spec, rows).least_device_bytes(), device_bytes);
  });
}

void summarise_memory(const Architecture& model, const v1::JobSpec& spec,
                      const std::optional<LoraConfig>& lora, v1::Summary& summary) {
  const auto measure = [&](const v1::JobSpec& keys, const v1::Summary& rows, auto& needs) {
    const auto adapter = lora ? lora : LoraConfig::of_job(keys, model, {});
    const JobTraits job{keys, model, adapter};
    const auto least = [&](const Abilities& device) {
      const MemoryModel memory = choose_stage(job, choose_kernels(job, device), rows, 0);
      return Planner(memory, keys, rows).least_device_bytes();
    };
    needs.set_min_device_bytes(least(Abilities::of_card(kAda)));
    needs.set_min_turing_bytes(least(Abilities::of_card(kTuring)));
    needs.set_min_cpu_bytes(least(Abilities::of_usual_cpu()));
  };
  const auto offer = [&](const std::string& settings, const v1::JobSpec& keys,
                         const v1::Summary& rows) {
    v1::Summary::Alternative& alternative = *summary.add_alternatives();
    alternative.set_settings(settings);
    measure(keys, rows, alternative);
  };
  measure(spec, summary, summary);

  std::vector<std::pair<std::string, v1::JobSpec>> bases = {{"", spec}};
  for (const Change& change : ways_to_save(model, spec)) {
    v1::JobSpec changed = spec;
    change.apply(changed);
    offer(change.settings, changed, summary);
    bases.resize(1);
    bases.emplace_back(change.settings + ", ", changed);
  }
  if (model.seq2seq || model.vision || !spec::trains(spec)) return;
  // Shorter rows, as the job is and with the last of those changes.
  const int sides = spec::takes_pairs(spec) ? 2 : 1;
  const std::uint64_t longest = summary.longest_example() / sides;
  for (const auto& [settings, keys] : bases) {
    for (auto length = std::bit_ceil(longest) / 2;
         length >= std::max<std::uint64_t>(longest / 16, 64); length /= 2) {
      v1::Summary rows = summary;
      rows.set_longest_example(sides * length);
      offer(fmt::format("{}max_length: {}", settings, length), keys, rows);
    }
  }
}

}  // namespace hone::arch
