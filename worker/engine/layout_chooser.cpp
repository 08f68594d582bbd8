#include "worker/engine/layout_chooser.h"

#include <ATen/Parallel.h>

#include "common/base/text.h"
#include "common/spec/resolve.h"
#include "worker/engine/device_memory.h"
#include "worker/ops/dispatch.h"

namespace hone::train {
namespace {

constexpr int kMostThreads = 4096;

void set_layout(NumericSettings& settings, const arch::Layout& layout) {
  settings.set_tokens_per_pass(layout.tokens_per_pass);
  settings.set_rows_per_head_chunk(layout.rows_per_head_chunk);

  settings.set_recomputed_blocks(layout.recomputed_blocks);
  settings.set_inputs_on_host(layout.inputs_on_host);
  settings.set_shares_prefixes(layout.sharing.is_on);
}

// Why the checkpoint's settings cannot be taken over; empty if it can.
std::string find_mismatch(const NumericSettings& saved, const NumericSettings& ours,
                          const v1::JobSpec& spec) {
  if (saved.device() != ours.device() || saved.dtype() != ours.dtype()) {
    return fmt::format("it was saved in {} on {}, and this is {} on {}", saved.dtype(),
                       saved.device(), ours.dtype(), ours.device());
  }
  if (saved.replicas() != ours.replicas() || saved.zero_stage() != ours.zero_stage()) {
    return fmt::format("it was saved by {} at stage {}, and this is {} at stage {}",
                       counted(saved.replicas() + 1, "rank"), saved.zero_stage(),
                       ours.replicas() + 1, ours.zero_stage());
  }
  if (saved.memory_retries() < ours.memory_retries())
    return "its layout has since run out of memory";
  const auto asked = [](const NumericSettings& of) {
    return std::max(of.planned_tokens_per_pass(), of.tokens_per_pass());
  };
  const bool asks_for_another = (spec.has_max_tokens_per_pass() && asked(saved) != asked(ours)) ||
                                (spec.gradient_checkpointing() != "auto" &&
                                 saved.recomputed_blocks() != ours.recomputed_blocks());
  if (asks_for_another) return "max_tokens_per_pass or gradient_checkpointing has changed";
  if (saved.shares_prefixes() != ours.shares_prefixes() &&
      (saved.shares_prefixes() || spec.has_share_prefixes()))
    return fmt::format("it {} prefixes", saved.shares_prefixes() ? "shared" : "did not share");
  const bool needs_more = saved.tokens_per_pass() > ours.tokens_per_pass() ||
                          saved.rows_per_head_chunk() > ours.rows_per_head_chunk() ||
                          saved.recomputed_blocks() < ours.recomputed_blocks();
  // What a layout leaves free covers two machines of one kind.
  const bool has_less = ours.device_memory_bytes() < saved.device_memory_bytes() / 20 * 19;
  return needs_more && has_less ? "its layout needs more memory than this device has" : "";
}

}  // namespace

LayoutChooser::LayoutChooser(const Task& task, const LoadedModel& model, const Device& device,
                             Reporter& reporter)
    : task_(task),
      network_(model.network()),
      reporter_(reporter),
      sharding_(model.engine().sharding),
      planner_(model.memory(), task.job().spec(), task.job().summary()) {
  settings_.set_device(device.name);
  settings_.set_device_memory_bytes(device.memory_bytes);
  settings_.set_dtype(model.plan().dtype_name());
  settings_.set_threads(task.threads());
  settings_.set_replicas(sharding_.ranks().size() - 1);
  settings_.set_zero_stage(model.memory().zero_stage());
  settings_.set_memory_retries(task.job().memory_retries());
  arch::Layout planned = planner_.plan(device.memory_bytes);
  if (task.job().memory_retries() > 0)
    settings_.set_planned_tokens_per_pass(planned.tokens_per_pass);
  for (int retry = 0; retry < task.job().memory_retries(); ++retry)
    planned = shrink_for_any_step(planned).value_or(planned);
  set_layout(settings_, planned);
  // On a CPU, the host's memory is the device's.
  if (device.id.is_cpu())
    model.engine().images.limit_cache(device.memory_bytes - planner_.peak(planned));

  const auto folder = find_input(task, spec::kResumeKey);
  if (folder) take_over(read_resume_state(*folder).arithmetic());
  const std::vector<std::string> kernels = model.plan().kernels.names();
  settings_.mutable_kernels()->Assign(kernels.begin(), kernels.end());
}

void LayoutChooser::take_over(const NumericSettings& saved) {
  if (saved.tokens_per_pass() < 1 || saved.rows_per_head_chunk() < 1 ||
      saved.recomputed_blocks() < 0 || saved.threads() < 1 || saved.threads() > kMostThreads) {
    refuse("the checkpoint records an impossible layout or number of threads");
  }
  if (const std::string why = find_mismatch(saved, settings_, task_.job().spec()); !why.empty())
    return reporter_.warn("rounding will differ from before the checkpoint: {}", why);
  if (network_.device().is_cpu() && saved.threads() != settings_.threads()) {
    reporter_.info("using the checkpoint's {} threads, not {}, to keep its rounding",
                   saved.threads(), settings_.threads());
    at::set_num_threads(saved.threads());
  }
  if (settings_.shares_prefixes() && !saved.shares_prefixes()) {
    reporter_.info(
        "prefixes are not shared, to keep the checkpoint's rounding; share_prefixes: true shares "
        "them");
  }
  settings_ = saved;
}

arch::Layout LayoutChooser::layout() const {
  return {
      settings_.tokens_per_pass(), settings_.rows_per_head_chunk(), settings_.recomputed_blocks(),
      settings_.inputs_on_host(),
      settings_.shares_prefixes() ? arch::Sharing::of(network_.architecture()) : arch::Sharing()};
}

std::optional<arch::Layout> LayoutChooser::shrink_for_any_step(const arch::Layout& layout) const {
  const v1::Summary& plan = task_.job().summary();
  // Without steps, there is only an evaluation, which fills its passes.
  const double examples =
      std::ceil(static_cast<double>(plan.examples_per_step()) / sharding_.ranks().size());
  const double tokens = examples > 0 ? examples * plan.longest_example() : INFINITY;
  return planner_.shrink(layout, std::min<double>(tokens, layout.tokens_per_pass),
                         plan.longest_example());
}

std::string LayoutChooser::describe(const arch::Layout& layout) const {
  std::string text = fmt::format("up to {} tokens a pass and {} logits at once",
                                 layout.tokens_per_pass, layout.rows_per_head_chunk);
  if (layout.recomputed_blocks > 0)
    text += fmt::format(", recomputing {} of {}", layout.recomputed_blocks,
                        counted(network_.architecture().text_block_count(), "block"));
  return text + (layout.inputs_on_host ? " from inputs that wait on the host" : "");
}

at::Tensor LayoutChooser::run_step(std::int64_t step, data::Examples examples,
                                   const Attempt& attempt) {
  arch::Layout fitted = layout();
  at::Tensor loss = retry_smaller(fitted, fmt::format("step {}", step), step, examples, attempt);
  if (fitted.tokens_per_pass < settings_.tokens_per_pass() &&
      settings_.planned_tokens_per_pass() == 0)
    settings_.set_planned_tokens_per_pass(settings_.tokens_per_pass());
  set_layout(settings_, fitted);
  return loss;
}

at::Tensor LayoutChooser::run_evaluation(std::int64_t step, data::Examples examples,
                                         const Attempt& attempt) const {
  arch::Layout fitted = layout();
  return retry_smaller(fitted, "the evaluation", step, examples, attempt);
}

at::Tensor LayoutChooser::retry_smaller(arch::Layout& layout, const std::string& what,
                                        std::int64_t step, data::Examples examples,
                                        const Attempt& attempt) const {
  const bool is_alone = sharding_.ranks().size() == 1;
  for (;;) {
    try {
      return attempt(layout);
    } catch (const c10::OutOfMemoryError&) {
      if (is_alone) sharding_.drop_gradients();
    }
    release_free_memory(network_.device());
    std::int64_t tokens = 0;
    std::int64_t longest = 0;
    for (const data::Example& example : examples) {
      tokens += example.size();
      longest = std::max(longest, example.size());
    }

    const std::optional<arch::Layout> smaller =
        is_alone ? planner_.shrink(layout, tokens, longest) : shrink_for_any_step(layout);
    if (!smaller) {
      fail(Code::kFailedPrecondition,
           "{} ran out of memory on {}, even one example of {} tokens at a time; {}{}lower "
           "max_length, or use LoRA or load_in_4bit",
           what, task_.device().id(), longest,
           is_alone || settings_.zero_stage() == 3
               ? ""
               : fmt::format("set a zero_stage above {}, ", settings_.zero_stage()),
           task_.job().spec().gradient_checkpointing() == "false" ? "allow gradient_checkpointing, "
                                                                  : "");
    }
    if (!is_alone) {
      throw NeedsSmallerLayout(
          fmt::format("{} ran out of memory on rank {}, and the job goes on with smaller passes",
                      what, sharding_.ranks().rank()));
    }
    layout = *smaller;
    reporter_.warn_at(step, "{} ran out of memory, and is done again with {}", what,
                      describe(layout));
  }
}

}  // namespace hone::train
