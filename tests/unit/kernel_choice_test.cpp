#include "arch/plan/kernel_choice.h"

#include <gmock/gmock.h>

#include "arch/families/families.h"

namespace hone::arch {
namespace {

using enum Kernel;
using testing::HasSubstr;
using testing::Optional;

struct Job {
  v1::JobSpec spec;
  Architecture config = parse_architecture(families().at("llama").example);
  std::optional<LoraConfig> lora = LoraConfig{.rank = 16};

  Job() { spec.set_train_file("rows"); }
  JobTraits traits() const { return {spec, config, lora}; }
  KernelPlan on(const Abilities& device) const { return choose_kernels(traits(), device); }
};

// As after a self-test in which both variants took `ratio` of their rivals' time.
Abilities tested(Abilities device, double ratio, KernelSet failed = {}) {
  internal::Verdict verdict;
  for (const Kernel kernel : device.usable.members()) {
    auto& check = *verdict.add_checks();
    check.set_name(name_of(kernel));
    check.set_outcome(failed.has(kernel) ? check.WRONG : check.PASSED);
    check.set_seconds(ratio);
    if (variants().has(kernel)) check.set_rival_seconds(1);
  }
  device.apply(verdict);
  return device;
}

TEST(KernelChoice, EachCardGetsWhatItCanRun) {
  Job job;
  const KernelPlan t4 = job.on(Abilities::of_card(75));
  EXPECT_EQ(t4.dtype, Dtype::kFp16);
  EXPECT_TRUE(t4.has(kRmsNorm) && t4.has(kFp32Sums) && t4.has(kEfficientAttention));
  EXPECT_FALSE(t4.has(kFlashAttention));
  for (const int capability : {80, 86, 89, 90, 100, 103, 120}) {
    const KernelPlan plan = job.on(Abilities::of_card(capability));
    EXPECT_EQ(plan.dtype, Dtype::kBf16);
    EXPECT_TRUE(plan.has(kFlashAttention));
    EXPECT_EQ(Abilities::of_card(capability).usable.has(kCutlassProducts),
              capability >= 90 && capability < 120);
    EXPECT_EQ(plan.has(kCudnnAttention), capability >= 90 && capability < 120) << capability;
  }
  const KernelPlan other = job.on(Abilities::of_card(0));
  EXPECT_EQ(other.kernels, KernelSet{kLinear});
  EXPECT_FALSE(other.has_fp64);

  job.config.overflows_fp16 = true;
  EXPECT_EQ(job.on(Abilities::of_card(75)).dtype, Dtype::kFp32);
}

TEST(KernelChoice, TakesTheFasterVariantUnlessItIsToldOtherwise) {
  Job job;
  const Abilities card = Abilities::of_card(80);
  EXPECT_EQ(job.on(tested(card, 0.9)).kernels & variants(), card.usable & variants());
  EXPECT_TRUE((job.on(tested(card, 0.99)).kernels & variants()).empty());

  job.spec.add_experiments("flash_attention");
  job.spec.add_experiments("wide_lora");
  for (const double ratio : {0.5, 2.0})
    EXPECT_EQ(job.on(tested(card, ratio)).kernels & variants(), KernelSet{kWideLora});
}

TEST(KernelChoice, AMarginThatWasNotTimedMustBeAskedFor) {
  Job job;
  job.lora->rank = 64;
  const Abilities card = tested(Abilities::of_card(90), 0.5);
  EXPECT_FALSE(job.on(card).has(kWideLora));
  job.spec.add_experiments("wide_lora");
  EXPECT_EQ(job.on(card).margin, 192);
}

TEST(KernelChoice, TimingDoesNotCountOnACpuOrUnderFullDeterminism) {
  Job job;
  EXPECT_EQ(job.on(tested(Abilities::of_usual_cpu(), 0.1)).kernels,
            job.on(tested(Abilities::of_usual_cpu(), 10)).kernels);
  job.spec.set_full_determinism(true);
  const KernelPlan plan = job.on(tested(Abilities::of_card(90), 0.1));
  EXPECT_EQ(plan.kernels, job.on(tested(Abilities::of_card(90), 10)).kernels);
  EXPECT_FALSE(plan.has(kCudnnAttention));
}

TEST(KernelChoice, NothingIsUsedThatHasNotPassed) {
  Job job;
  job.spec.add_experiments("cudnn_attention");
  const KernelPlan plan =
      job.on(tested(Abilities::of_card(90), 0.1, {kSwiglu, kCudnnAttention, kLinear}));
  EXPECT_TRUE((plan.kernels & KernelSet{kSwiglu, kCudnnAttention, kLinear, kWideLora, kAlignedHead})
                  .empty());
  EXPECT_THAT(unmet_experiments(plan, job.spec),
              testing::ElementsAre(HasSubstr("cudnn_attention")));

  Abilities untested = Abilities::of_card(90);
  untested.apply({});
  EXPECT_TRUE(job.on(untested).kernels.empty());
}

TEST(KernelChoice, AResumeTakesItsKernelsOverOrSaysWhyNot) {
  Job job;
  const KernelPlan saved = job.on(tested(Abilities::of_card(90), 0.5));
  KernelPlan plan;
  const auto resume_on = [&](const Abilities& device, const std::vector<std::string>& names) {
    plan = job.on(device);
    return take_over_kernels(plan, names, job.traits(), device);
  };
  const Abilities slower = tested(Abilities::of_card(90), 2);
  EXPECT_EQ(resume_on(slower, saved.kernels.names()), std::nullopt);
  EXPECT_EQ(std::pair(plan.kernels, plan.margin), std::pair(saved.kernels, saved.margin));

  EXPECT_THAT(resume_on(tested(slower, 2, {kRope}), saved.kernels.names()),
              Optional(HasSubstr("it used rope")));
  EXPECT_FALSE(plan.has(kRope));
  EXPECT_THAT(resume_on(slower, {"linear", "next_year"}), Optional(HasSubstr("next_year")));
  EXPECT_THAT(resume_on(slower, {}), Optional(HasSubstr("kernels: plain")));
  job.spec.add_experiments("plain_lora");
  EXPECT_THAT(resume_on(slower, saved.kernels.names()), Optional(HasSubstr("experiments")));
  job.spec.set_full_determinism(true);
  EXPECT_THAT(resume_on(slower, saved.kernels.names()),
              Optional(HasSubstr("it used cudnn_attention")));
}

}  // namespace
}  // namespace hone::arch
