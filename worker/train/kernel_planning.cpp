#include "worker/train/kernel_planning.h"

#include "common/checkpoint_folder.h"
#include "common/spec/resolve.h"

namespace hone::train {
namespace {

// Format 2 names no kernels. On a CPU they follow from the job's keys; on a GPU its rounding cannot
// be had again.
std::optional<std::vector<std::string>> saved_kernels(const ResumeState& state,
                                                      const shapes::KernelPlan& ours,
                                                      const v1::JobSpec& spec) {
  const auto& names = state.arithmetic().kernels();
  if (state.format_version() > 2) return std::vector(names.begin(), names.end());
  if (!ours.is_cpu) return std::nullopt;
  shapes::KernelSet used = {shapes::Kernel::kLinear};
  used.set(shapes::Kernel::kWideLora, spec::tries(spec, "wide_lora"));
  return (used & ours.kernels).names();
}

}  // namespace

shapes::KernelPlan plan_kernels(const Task& task, const adapters::Blueprint& model,
                                const Compute& compute, Reporter& reporter) {
  const v1::JobSpec& spec = task.job().spec();
  const shapes::JobTraits job{spec, model.model->config(), model.lora};
  shapes::KernelPlan plan = shapes::choose_kernels(job, compute.abilities);
  if (const auto& failed = task.device().failed_kernels();
      !failed.empty() && spec.kernels() != "plain") {
    reporter.warn(
        "{} failed the self-test on {}, so this job does without, and may be slower; "
        "`hone doctor --device {}` on its worker says more",
        fmt::join(failed, ", "), compute.name, task.device().id());
  }

  const auto folder = find_input(task, spec::kResumeKey);
  const ResumeState state = folder ? read_resume_state(*folder) : ResumeState();
  // Another device or dtype rounds otherwise in any case, and the Fitter says so.
  if (state.arithmetic().device() != compute.name ||
      state.arithmetic().dtype() != plan.dtype_name())
    return plan;
  const auto saved = saved_kernels(state, plan, spec);
  const auto why_not = saved ? shapes::take_over_kernels(plan, *saved, job, compute.abilities)
                             : "it is from a Hone with other GPU kernels";
  if (why_not) reporter.warn("rounding will differ from before the checkpoint: {}", *why_not);
  return plan;
}

}  // namespace hone::train
