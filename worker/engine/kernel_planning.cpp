#include "worker/engine/kernel_planning.h"

#include "common/formats/checkpoint_folder.h"
#include "common/spec/resolve.h"

namespace hone::train {
namespace {

// Format 2 names no kernels. On a CPU they follow from the job's keys; on a GPU its rounding cannot
// be had again.
std::optional<std::vector<std::string>> saved_kernels(const ResumeState& state,
                                                      const arch::KernelPlan& ours,
                                                      const v1::JobSpec& spec) {
  const auto& names = state.arithmetic().kernels();
  if (state.format_version() > 2) return std::vector(names.begin(), names.end());
  if (!ours.is_cpu) return std::nullopt;
  arch::KernelSet used = {arch::Kernel::kLinear};
  used.set(arch::Kernel::kWideLora, spec::tries(spec, "wide_lora"));
  return (used & ours.kernels).names();
}

}  // namespace

arch::KernelPlan plan_kernels(const Task& task, const adapters::ModelPlan& model,
                              const Device& device, Reporter& reporter) {
  const v1::JobSpec& spec = task.job().spec();
  const arch::JobTraits job{spec, model.model->config(), model.lora};
  arch::KernelPlan plan = arch::choose_kernels(job, device.abilities);
  if (const auto& failed = task.device().failed_kernels();
      !failed.empty() && spec.kernels() != "plain") {
    reporter.warn(
        "{} failed the self-test on {}, so this job does without, and may be slower; "
        "`hone doctor --device {}` on its worker says more",
        fmt::join(failed, ", "), device.name, task.device().id());
  }

  const auto folder = find_input(task, spec::kResumeKey);
  const ResumeState state = folder ? read_resume_state(*folder) : ResumeState();
  // Another device or dtype rounds otherwise in any case, and LayoutChooser says so.
  if (state.arithmetic().device() != device.name || state.arithmetic().dtype() != plan.dtype_name())
    return plan;
  const auto saved = saved_kernels(state, plan, spec);
  const auto why_not = saved ? arch::take_over_kernels(plan, *saved, job, device.abilities)
                             : "it is from a Hone with other GPU kernels";
  if (why_not) reporter.warn("rounding will differ from before the checkpoint: {}", *why_not);
  return plan;
}

}  // namespace hone::train
