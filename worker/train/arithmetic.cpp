#include "worker/train/arithmetic.h"

#include <ATen/Parallel.h>

#include "common/spec/resolve.h"
#include "common/text.h"
#include "worker/ops/dispatch.h"
#include "worker/train/device_memory.h"

namespace hone::train {
namespace {

constexpr int kMostThreads = 4096;

void set_layout(Arithmetic& arithmetic, const shapes::Layout& layout) {
  arithmetic.set_tokens_per_pass(layout.tokens_per_pass);
  arithmetic.set_rows_per_head_chunk(layout.rows_per_head_chunk);
  arithmetic.set_recompute(layout.recomputed_blocks > 0);
  arithmetic.set_recomputed_blocks(layout.recomputed_blocks);
  arithmetic.set_inputs_on_host(layout.inputs_on_host);
}

// Why the checkpoint's arithmetic cannot be taken over; empty if it can.
std::string find_mismatch(const Arithmetic& saved, const Arithmetic& ours,
                          const v1::JobSpec& spec) {
  if (saved.device() != ours.device() || saved.dtype() != ours.dtype()) {
    return fmt::format("it was saved in {} on {}, and this is {} on {}", saved.dtype(),
                       saved.device(), ours.dtype(), ours.device());
  }
  const std::int64_t asked = std::max(saved.planned_tokens_per_pass(), saved.tokens_per_pass());
  const bool asks_for_another =
      (spec.has_max_tokens_per_pass() && asked != ours.tokens_per_pass()) ||
      (spec.gradient_checkpointing() != "auto" &&
       saved.recomputed_blocks() != ours.recomputed_blocks());
  if (asks_for_another) return "max_tokens_per_pass or gradient_checkpointing has changed";
  const bool needs_more = saved.tokens_per_pass() > ours.tokens_per_pass() ||
                          saved.rows_per_head_chunk() > ours.rows_per_head_chunk() ||
                          saved.recomputed_blocks() < ours.recomputed_blocks();
  // What a layout leaves free covers two machines of one kind.
  const bool has_less = ours.device_memory_bytes() < saved.device_memory_bytes() / 20 * 19;
  return needs_more && has_less ? "its layout needs more memory than this device has" : "";
}

}  // namespace

Fitter::Fitter(const Task& task, const JobModel& model, const Compute& compute, Reporter& reporter)
    : task_(task),
      network_(model.network()),
      reporter_(reporter),
      memory_(network_.config(), task.job().spec(), model.lora(),
              {compute.device.is_cpu(), ops::has_kernels(compute.device),
               static_cast<std::int64_t>(at::elementSize(compute.dtype))}),
      planner_(memory_, task.job().spec(), task.job().summary()) {
  const std::string& card = task.device().description();
  arithmetic_.set_device(card.empty() ? c10::DeviceTypeName(compute.device.type(), true) : card);
  arithmetic_.set_device_memory_bytes(compute.memory_bytes);
  arithmetic_.set_dtype(compute.dtype_name());
  arithmetic_.set_threads(task.threads());
  set_layout(arithmetic_, planner_.plan(compute.memory_bytes));

  const auto folder = find_input(task, spec::kResumeKey);
  ResumeState state = folder ? read_resume_state(*folder) : ResumeState();
  if (!state.has_arithmetic()) return;
  Arithmetic& saved = *state.mutable_arithmetic();
  if (saved.recompute() && saved.recomputed_blocks() == 0)
    saved.set_recomputed_blocks(network_.config().block_count());
  take_over(saved);
}

void Fitter::take_over(const Arithmetic& saved) {
  if (saved.tokens_per_pass() < 1 || saved.rows_per_head_chunk() < 1 ||
      saved.recomputed_blocks() < 0 || saved.threads() < 1 || saved.threads() > kMostThreads) {
    refuse("the checkpoint records an impossible layout or number of threads");
  }
  if (const std::string why = find_mismatch(saved, arithmetic_, task_.job().spec()); !why.empty())
    return reporter_.warn("rounding will differ from before the checkpoint: {}", why);
  if (network_.device().is_cpu() && saved.threads() != arithmetic_.threads()) {
    reporter_.info("using the checkpoint's {} threads, not {}, to keep its rounding",
                   saved.threads(), arithmetic_.threads());
    at::set_num_threads(saved.threads());
  }
  arithmetic_ = saved;
}

shapes::Layout Fitter::layout() const {
  return {arithmetic_.tokens_per_pass(), arithmetic_.rows_per_head_chunk(),
          arithmetic_.recomputed_blocks(), arithmetic_.inputs_on_host()};
}

std::string Fitter::describe(const shapes::Layout& layout) const {
  std::string text = fmt::format("up to {} tokens a pass and {} logits at once",
                                 layout.tokens_per_pass, layout.rows_per_head_chunk);
  if (layout.recomputed_blocks > 0)
    text += fmt::format(", recomputing {} of {}", layout.recomputed_blocks,
                        counted(network_.config().block_count(), "block"));
  return text + (layout.inputs_on_host ? " from inputs that wait on the host" : "");
}

at::Tensor Fitter::fit_step(std::int64_t step, data::Examples examples, const Attempt& attempt) {
  shapes::Layout fitted = layout();
  at::Tensor loss = fit(fitted, fmt::format("step {}", step), step, examples, attempt);
  if (fitted.tokens_per_pass < arithmetic_.tokens_per_pass() &&
      arithmetic_.planned_tokens_per_pass() == 0)
    arithmetic_.set_planned_tokens_per_pass(arithmetic_.tokens_per_pass());
  set_layout(arithmetic_, fitted);
  return loss;
}

at::Tensor Fitter::fit_evaluation(std::int64_t step, data::Examples examples,
                                  const Attempt& attempt) const {
  shapes::Layout fitted = layout();
  return fit(fitted, "the evaluation", step, examples, attempt);
}

at::Tensor Fitter::fit(shapes::Layout& layout, const std::string& what, std::int64_t step,
                       data::Examples examples, const Attempt& attempt) const {
  for (;;) {
    try {
      return attempt(layout);
    } catch (const c10::OutOfMemoryError&) {
      for (const models::Unit& unit : network_.parameters().units()) unit.gradient.zero_();
    }
    release_free_memory(network_.device());
    std::int64_t tokens = 0;
    std::int64_t longest = 0;
    for (const data::ExampleView& sequence : data::sequences_of(examples)) {
      tokens += sequence.size();
      longest = std::max(longest, sequence.size());
    }
    const std::optional<shapes::Layout> smaller = planner_.shrink(layout, tokens, longest);
    if (!smaller) {
      fail(Code::kFailedPrecondition,
           "{} ran out of memory on {}, even one example of {} tokens at a time; {}lower "
           "max_length, or use LoRA or load_in_4bit",
           what, task_.device().id(), longest,
           task_.job().spec().gradient_checkpointing() == "false" ? "allow gradient_checkpointing, "
                                                                  : "");
    }
    layout = *smaller;
    reporter_.warn_at(step, "{} ran out of memory, and is done again with {}", what,
                      describe(layout));
  }
}

}  // namespace hone::train
