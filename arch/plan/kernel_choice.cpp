#include "arch/plan/kernel_choice.h"

#include "common/base/jobs.h"
#include "common/spec/adapters.h"
#include "common/spec/resolve.h"

namespace hone::arch {
namespace {

using enum Kernel;

// A variant must win by more than the timing's noise.
constexpr double kClearWin = 0.98;

// These are made of ATen's operators alone.
KernelSet on_any_device() { return {kLinear, kWideLora}; }
KernelSet on_cpus_too() {
  return {kDropout, kRmsNorm,   kLayerNorm,       kRope,           kSwiglu,  kCrossEntropy, kNf4,
          kMxfp4,   kDeltaRule, kGroupedProducts, kPagedAttention, kSampling};
}

Abilities of_this_cpu() {
  Abilities cpu = Abilities::of_usual_cpu();
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
    cpu.usable = on_any_device();
  // Every processor with AMX has it too.
  cpu.usable.set(kNativeBf16, __builtin_cpu_supports("avx512bf16"));
  // ATen's own fp32 products are MKL's, which is the faster of the two only on Intel's processors.
  cpu.usable.set(kOneDnnProducts, __builtin_cpu_is("amd"));
#endif
  return cpu;
}

Dtype choose_dtype(const JobTraits& job, const Abilities& device) {
  const auto named = std::ranges::find(kDtypeNames, job.spec.dtype());
  if (named != kDtypeNames.end()) return static_cast<Dtype>(named - kDtypeNames.begin());
  if (device.is_cpu) return Dtype::kFp32;
  if (!is_before_ampere(device.compute_capability)) return Dtype::kBf16;
  return job.model.overflows_fp16 ? Dtype::kFp32 : Dtype::kFp16;
}

std::int64_t widest_margin(const JobTraits& job) {
  // A query, a key and a value stack their ranks.
  const std::int64_t rank =
      job.lora->target_parameters.empty() ? job.lora->highest_rank() : job.lora->rank;
  return (3 * rank + kMarginStep - 1) / kMarginStep * kMarginStep;
}

// The device's kernels that this job can use.
KernelSet candidates(const JobTraits& job, Dtype dtype, const Abilities& device) {
  if (job.spec.kernels() == "plain") return {};
  const bool in_4_bits = job.spec.load_in_4bit() || job.model.stored_in_4_bits;
  KernelSet kernels = device.usable & kernels_for(dtype);
  const auto only_if = [&](bool suits, KernelSet some) {
    if (!suits) kernels = kernels - some;
  };

  only_if(in_4_bits, {kNf4});
  only_if(spec::generates(job.spec), {kThinProducts});
  // An evaluation writes a few answers, and any calls of tools.
  only_if(spec::generates(job.spec) || (spec::validates(job.spec) && !job.model.gives_scores),
          {kPagedAttention, kSampling});
  only_if(spec::method_of(job.spec) == spec::Method::kDistill, {kDivergence});
  only_if(job.model.count_of<DeltaNet>() > 0, {kDeltaRule});
  only_if(job.model.count_of<Experts>() > 0, {kRouting, kGroupedProducts});
  only_if(kernels.has(kGroupedProducts), {kCutlassProducts});
  only_if(job.model.has_mxfp4_experts, {kMxfp4});
  only_if(kernels.has(kLinear), {kAlignedHead, kWideLora});
  // cuDNN's backward pass cannot be made repeatable.
  only_if(!job.spec.full_determinism(), {kCudnnAttention});
  only_if(job.lora && job.lora->dropout == 0 && spec::trains(job.spec) && !in_4_bits &&
              !job.spec.load_in_8bit(),
          {kWideLora});
  return kernels;
}

// The variants that the job asks for, and those whose rivals it asks for.
std::pair<KernelSet, KernelSet> forced(const v1::JobSpec& spec) {
  KernelSet on;
  KernelSet off;
  on.set(kCudnnAttention, spec::tries(spec, "cudnn_attention"));
  off.set(kCudnnAttention, spec::tries(spec, "flash_attention"));
  on.set(kWideLora, spec::tries(spec, "wide_lora"));
  off.set(kWideLora, spec::tries(spec, "plain_lora"));
  return {on, off};
}

void set_kernels(KernelPlan& plan, KernelSet kernels, const JobTraits& job) {
  plan.kernels = kernels;
  plan.margin = plan.has(kWideLora) ? widest_margin(job) : 0;
}

}  // namespace

KernelSet kernels_for(Dtype dtype) {
  const KernelSet all(KernelSet::Bits().set());
  if (dtype == Dtype::kFp8) return all - KernelSet{kWideLora};
  if (dtype == Dtype::kBf16) return all - KernelSet{kFp8};
  const KernelSet in_fp16 = all - KernelSet{kFp8, kNativeBf16, kCutlassProducts};
  if (dtype == Dtype::kFp16) return in_fp16;
  return in_fp16 - KernelSet{kFp32Sums, kAlignedHead, kFlashAttention, kCudnnAttention};
}

Abilities Abilities::of_usual_cpu() {
  return {.usable = on_any_device() | on_cpus_too() | KernelSet{kCpuAttention, kThinProducts}};
}

Abilities Abilities::of_card(int compute_capability) {
  Abilities card{
      .is_cpu = false, .compute_capability = compute_capability, .usable = on_any_device()};
  if (compute_capability < kTuring) return card;
  card.usable =
      card.usable | on_cpus_too() | KernelSet{kFp32Sums,  kAlignedHead, kGradientNorm,      kAdamW,
                                              kAdamW8Bit, kRouting,     kEfficientAttention};
  card.usable = card.usable | KernelSet{kTiledAttention, kSharedPrefixes, kDivergence};
  if (compute_capability >= kAmpere)
    card.usable = card.usable | KernelSet{kFlashAttention, kCudnnAttention};
  card.usable.set(kFp8, compute_capability >= kAda);
  // Hopper and the Blackwell of data centres. On other cards, LibTorch's grouped product makes the
  // host wait and loops over the groups.
  const bool is_for_data_centres = compute_capability / 10 == 9 || compute_capability / 10 == 10;
  card.usable.set(kCutlassProducts, is_for_data_centres);
  card.guessed_faster = {kWideLora, kCutlassProducts};
  // As PyTorch itself chooses.
  card.guessed_faster.set(kCudnnAttention, is_for_data_centres);
  card.timed_faster = card.guessed_faster;
  return card;
}

Abilities Abilities::of(const v1::Device& device) {
  return device.id() == "cpu" ? of_this_cpu() : of_card(device.compute_capability());
}

void Abilities::apply(const internal::Verdict& verdict) {
  KernelSet passed;
  for (const internal::Verdict::Check& check : verdict.checks()) {
    const std::optional<Kernel> kernel = find_kernel(check.name());
    if (!kernel || check.outcome() != internal::Verdict::Check::PASSED) continue;
    passed.set(*kernel);
    if (!is_cpu && check.rival_seconds() > 0)
      timed_faster.set(*kernel, check.seconds() < kClearWin * check.rival_seconds());
  }
  usable = usable & passed;
}

KernelPlan choose_kernels(const JobTraits& job, const Abilities& device) {
  KernelPlan plan{
      .is_cpu = device.is_cpu, .has_fp64 = device.has_fp64(), .dtype = choose_dtype(job, device)};
  KernelSet faster = job.spec.full_determinism() ? device.guessed_faster : device.timed_faster;
  // Every product pays for the margin, so a wider one may cost more than it saves.
  if (job.lora && widest_margin(job) > kMarginStep) faster.set(kWideLora, false);
  const auto [on, off] = forced(job.spec);
  set_kernels(plan, candidates(job, plan.dtype, device) - (variants() - (faster | on)) - off, job);
  return plan;
}

std::optional<std::string> take_over_kernels(KernelPlan& plan,
                                             const std::vector<std::string>& saved,
                                             const JobTraits& job, const Abilities& device) {
  KernelSet kernels;
  for (const std::string& name : saved) {
    const std::optional<Kernel> kernel = find_kernel(name);
    if (!kernel) return fmt::format("it used the kernel {:?}, which this Hone lacks", name);
    kernels.set(*kernel);
  }
  if (kernels.empty() != plan.kernels.empty())
    return fmt::format("it was saved with kernels: {}", kernels.empty() ? "plain" : "tuned");
  if (const KernelSet lacking = kernels - device.usable; !lacking.empty())
    return fmt::format("it used {}, which this device lacks or got wrong in its self-test",
                       fmt::join(lacking.names(), ", "));
  if (const KernelSet unsuited = kernels - candidates(job, plan.dtype, device); !unsuited.empty())
    return fmt::format("it used {}, which this job's keys rule out",
                       fmt::join(unsuited.names(), ", "));
  const auto [on, off] = forced(job.spec);
  if ((kernels & (on | off)) != (plan.kernels & (on | off)))
    return "experiments asks for another variant than it used";
  set_kernels(plan, kernels, job);
  return std::nullopt;
}

std::vector<std::string> unmet_experiments(const KernelPlan& plan, const v1::JobSpec& spec) {
  std::vector<std::string> warnings;
  const auto expect = [&](const char* name, bool is_met, const char* needs) {
    if (spec::tries(spec, name) && !is_met)
      warnings.push_back(fmt::format("{} has no effect: it needs {}", name, needs));
  };
  expect("cudnn_attention", plan.has(kCudnnAttention),
         "half precision on an Ampere card or later that passed its self-test, and no "
         "full_determinism");
  expect("flash_attention", plan.has(kFlashAttention),
         "half precision on an Ampere card or later that passed its self-test");
  expect("wide_lora", plan.has(kWideLora),
         "LoRA's training without dropout, fp8, 4 or 8 bits, or stage 3");
  expect("plain_lora", spec::uses_lora(spec) || spec.has_adapter_name_or_path(), "LoRA");
  return warnings;
}

}  // namespace hone::arch
