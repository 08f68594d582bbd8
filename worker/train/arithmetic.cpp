#include "worker/train/arithmetic.h"

#include <ATen/Parallel.h>

#include "common/spec/resolve.h"

namespace hone::train {
namespace {

constexpr int kMostThreads = 4096;

Arithmetic plan(const Task& task, const JobModel& model, const Compute& compute) {
  const shapes::Layout layout = model.plan_layout();
  Arithmetic planned;
  const std::string& card = task.device().description();
  planned.set_device(card.empty() ? c10::DeviceTypeName(compute.device.type(), true) : card);
  planned.set_device_memory_bytes(compute.memory_bytes);
  planned.set_dtype(compute.dtype_name());
  planned.set_threads(task.threads());
  planned.set_tokens_per_pass(layout.tokens_per_pass);
  planned.set_rows_per_head_chunk(layout.rows_per_head_chunk);
  planned.set_recompute(layout.recompute);
  return planned;
}

// Why the checkpoint's arithmetic cannot be taken over; empty if it can.
std::string find_mismatch(const Arithmetic& saved, const Arithmetic& ours,
                          const v1::JobSpec& spec) {
  if (saved.device() != ours.device() || saved.dtype() != ours.dtype()) {
    return fmt::format("it was saved in {} on {}, and this is {} on {}", saved.dtype(),
                       saved.device(), ours.dtype(), ours.device());
  }
  const bool asks_for_another =
      (spec.has_max_tokens_per_pass() && saved.tokens_per_pass() != ours.tokens_per_pass()) ||
      (spec.gradient_checkpointing() != "auto" && saved.recompute() != ours.recompute());
  if (asks_for_another) return "max_tokens_per_pass or gradient_checkpointing has changed";
  const bool needs_more = saved.tokens_per_pass() > ours.tokens_per_pass() ||
                          saved.rows_per_head_chunk() > ours.rows_per_head_chunk() ||
                          (ours.recompute() && !saved.recompute());
  // A layout leaves a fifth of the memory free, which covers two machines of one kind.
  const bool has_less = ours.device_memory_bytes() < saved.device_memory_bytes() / 20 * 19;
  return needs_more && has_less ? "its layout needs more memory than this device has" : "";
}

}  // namespace

Arithmetic settle_arithmetic(const Task& task, const JobModel& model, const Compute& compute,
                             Reporter& reporter) {
  Arithmetic ours = plan(task, model, compute);
  const auto folder = find_input(task, spec::kResumeKey);
  const ResumeState state = folder ? read_resume_state(*folder) : ResumeState();
  if (!state.has_arithmetic()) return ours;

  const Arithmetic& saved = state.arithmetic();
  if (saved.tokens_per_pass() < 1 || saved.rows_per_head_chunk() < 1 || saved.threads() < 1 ||
      saved.threads() > kMostThreads) {
    refuse("the checkpoint records an impossible layout or number of threads");
  }
  if (const std::string why = find_mismatch(saved, ours, task.job().spec()); !why.empty()) {
    reporter.warn("rounding will differ from before the checkpoint: {}", why);
    return ours;
  }
  if (compute.device.is_cpu() && saved.threads() != ours.threads()) {
    reporter.info("using the checkpoint's {} threads, not {}, to keep its rounding",
                  saved.threads(), ours.threads());
    at::set_num_threads(saved.threads());
  }
  return saved;
}

}  // namespace hone::train
