#include "worker/self_test/checks.h"

#include <ATen/DeviceAccelerator.h>

#include <bit>

#include "common/base/jobs.h"
#include "common/base/stopwatch.h"
#include "worker/kernels/kernels.h"

namespace hone::self_test {
namespace {

using Check = Verdict::Check;
using arch::Abilities;
using arch::Dtype;
using arch::KernelSet;

// A device's rounding is a few times smaller, and a wrong index or a lost term gives far more. The
// unit tests allow less, but here a false alarm would slow every job.
double tolerance_for(Dtype dtype) {
  if (dtype == Dtype::kFp32) return 1e-4;
  return dtype == Dtype::kFp16 ? 5e-3 : 3e-2;
}

// Sizes that fill no block or tile evenly: many short rows, and a few of a real model's width.
std::vector<Size> sizes_for(const Case& tried) {
  std::vector<Size> sizes;
  for (int form = 0; form < tried.forms; ++form)
    sizes.insert(sizes.end(), {{37, 80, form}, {3, 576, form}});
  return sizes;
}

// Enough to keep the device busy: on an H100, a pass of 8,192 tokens through an 8B model's widths.
Size size_to_time(at::Device device) {
  const auto card = device.is_cuda() ? kernels::find_card(device.index()) : std::nullopt;
  const std::int64_t side = 64 * std::bit_floor<unsigned>(card ? card->multiprocessors : 4);
  return {std::min<std::int64_t>(side, 8192), std::min<std::int64_t>(side, 4096)};
}

// By the clock of an NVIDIA card, and on any other device by the host's.
double seconds_of(at::Device device, const std::function<void()>& work) {
  if (abilities_of(device).compute_capability == 0) {
    const auto wait = [&] {
      if (!device.is_cpu()) at::accelerator::synchronizeDevice(device.index());
    };
    wait();
    const Stopwatch watch;
    work();
    wait();
    return watch.seconds();
  }
  const c10::Stream stream = at::accelerator::getCurrentStream(device.index());
  c10::Event start(device.type(), c10::EventFlag::BACKEND_DEFAULT);
  c10::Event end(device.type(), c10::EventFlag::BACKEND_DEFAULT);
  start.record(stream);
  work();
  end.record(stream);
  end.synchronize();
  return start.elapsedTime(end) / 1000;
}

class Checker {
 public:
  Checker(at::Device device, const Verdict& verdict) : device_(device), verdict_(verdict) {}

  void check_device(Check& check) const {
    if (!device_.is_cpu()) compare(Kernel::kLinear, /*is_plain=*/true, check);
  }

  void check_kernel(Kernel kernel, Check& check) const {
    compare(kernel, /*is_plain=*/false, check);
    if (has_passed(check)) time_it(kernel, check);
  }

  void check_twins(Check& check) const {
    for (const Kernel kernel : (abilities_.usable - passed()).members()) {
      if (has_passed(check)) compare(kernel, /*is_plain=*/true, check);
    }
  }

  KernelSet passed() const {
    Abilities so_far = abilities_;
    so_far.apply(verdict_);
    return so_far.usable;
  }

 private:
  static KernelPlan plain(KernelPlan plan) {
    plan.kernels = {};
    plan.margin = 0;
    return plan;
  }

  void compare(Kernel kernel, bool is_plain, Check& check) const {
    const Case tried = case_of(kernel);
    for (const Dtype dtype : dtypes_for(kernel, abilities_)) {
      const KernelPlan plan = plan_to_try(kernel, dtype, abilities_, passed());
      const double tolerance = std::max(tolerance_for(dtype), tried.least_tolerance);
      for (const Size size : sizes_for(tried)) {
        const std::string where =
            fmt::format("{} in {}, at {} by {} in form {}", arch::name_of(kernel),
                        plan.dtype_name(), size.rows, size.width, size.form);
        check.set_detail(where);
        // JSON has no infinity.
        const double error =
            std::min(compare_with_twin(tried, size, is_plain ? plain(plan) : plan, device_), 1e30);
        if (error * check.tolerance() >= check.error() * tolerance) {
          check.set_error(error);
          check.set_tolerance(tolerance);
        }
        if (error <= tolerance) continue;
        check.set_outcome(Check::WRONG);
        check.set_detail(
            fmt::format("{}: off by {:.1e}, and {:.0e} is allowed", where, error, tolerance));
        return;
      }
    }
    check.clear_detail();
  }

  // The best of some rounds, after one in which the libraries make their plans.
  double time_under(const KernelPlan& plan, Kernel kernel) const {
    const int calls = arch::variants().has(kernel) ? 4 : 1;
    Trial trial(plan, device_, Trial::Purpose::kTiming);
    const Operation operation = case_of(kernel).prepare(trial, size_to_time(device_));
    operation();
    double best = INFINITY;
    for (int round = 0; round < 3; ++round) {
      best = std::min(best, seconds_of(device_, [&] {
                        for (int call = 0; call < calls; ++call) operation();
                      }));
    }
    return best / calls;
  }

  // In the dtype that `auto` gives, if the kernel has that. A card that others have filled is not
  // wrong, and stays untimed.
  void time_it(Kernel kernel, Check& check) const try {
    const KernelPlan plan =
        plan_to_try(kernel, dtypes_for(kernel, abilities_).front(), abilities_, passed());
    check.set_seconds(time_under(plan, kernel));
    check.set_twin_seconds(time_under(plain(plan), kernel));
    if (!arch::variants().has(kernel)) return;
    KernelPlan rival = plain(plan);
    rival.kernels = (passed() & arch::kernels_for(plan.dtype)) - arch::variants();
    check.set_rival_seconds(time_under(rival, kernel));
  } catch (const c10::OutOfMemoryError&) {
    check.clear_rival_seconds();
  }

  at::Device device_;
  const Verdict& verdict_;
  Abilities abilities_ = abilities_of(device_);
};

Check outcome_of(const std::string& name, const std::function<void(Check&)>& make) {
  Check check;
  check.set_name(name);
  check.set_outcome(Check::PASSED);
  try {
    make(check);
  } catch (const std::exception& error) {
    const std::string text = to_error(error).what();
    check.set_outcome(dynamic_cast<const c10::OutOfMemoryError*>(&error) ? Check::OUT_OF_MEMORY
                                                                         : Check::CRASHED);
    check.set_detail((check.detail().empty() ? "" : check.detail() + ": ") +
                     text.substr(0, text.find('\n')));
  }
  return check;
}

}  // namespace

Abilities abilities_of(at::Device device) {
  v1::Device described;
  described.set_id(device.is_cpu() ? "cpu" : device.str());
  if (const auto card = device.is_cuda() ? kernels::find_card(device.index()) : std::nullopt)
    described.set_compute_capability(card->capability);
  return Abilities::of(described);
}

std::vector<Dtype> dtypes_for(Kernel kernel, const Abilities& device) {
  using enum Dtype;
  if (kernel == Kernel::kFp8) return {kFp8};
  std::vector dtypes =
      device.is_cpu ? std::vector{kFp32, kBf16, kFp16} : std::vector{kBf16, kFp16, kFp32};
  std::erase_if(dtypes, [&](Dtype dtype) {
    return !arch::kernels_for(dtype).has(kernel) ||
           (dtype == kBf16 && is_before_ampere(device.compute_capability));
  });
  return dtypes;
}

KernelPlan plan_to_try(Kernel kernel, Dtype dtype, const Abilities& device, KernelSet others) {
  const KernelSet rivals =
      arch::variants() | KernelSet{Kernel::kCpuAttention, Kernel::kEfficientAttention,
                                   Kernel::kFlashAttention, Kernel::kTiledAttention};
  return {.is_cpu = device.is_cpu,
          .has_fp64 = device.has_fp64(),
          .dtype = dtype,
          .kernels = ((others - rivals) & arch::kernels_for(dtype)) | KernelSet{kernel},
          .margin = kernel == Kernel::kWideLora ? arch::kMarginStep : 0};
}

double compare_with_twin(const Case& tried, Size size, const KernelPlan& plan, at::Device device) {
  Trial tuned(plan, device);
  Trial twin({.dtype = plan.dtype}, at::kCPU);
  const Tensors got = tried.prepare(tuned, size)();
  const Tensors wanted = tried.prepare(twin, size)();
  TORCH_CHECK(tuned.guards_hold(), "it wrote past the end of a tensor");
  double furthest = 0;
  for (std::size_t i = 0; i < got.size(); ++i)
    furthest = std::max(furthest, difference(got[i], wanted[i]));
  return furthest;
}

void run_checks(at::Device device, Verdict verdict, const std::function<void()>& set_up,
                const std::function<void(const internal::SelfTestUpdate&)>& report) {
  const Checker checker(device, verdict);
  const auto passes = [&](const std::string& name, const std::function<void(Check&)>& make) {
    if (std::ranges::count(verdict.checks(), name, &Check::name) > 0) return true;
    internal::SelfTestUpdate update;
    update.set_begins(name);
    report(update);
    *update.mutable_check() = *verdict.add_checks() = outcome_of(name, make);
    report(update);
    return has_passed(update.check());
  };

  // A later process does without that check, and a failure here is blamed on the device all the
  // same.
  if (!verdict.checks().empty()) set_up();
  const bool works = passes(kDeviceCheck, [&](Check& check) {
    set_up();
    checker.check_device(check);
  });
  if (!works) return;
  const KernelSet kernels = abilities_of(device).usable;
  for (const Kernel kernel : kernels.members()) {
    if (!passes(arch::name_of(kernel), [&](Check& check) { checker.check_kernel(kernel, check); }))
      return;
  }
  if (checker.passed() != kernels &&
      !passes(kTwinsCheck, [&](Check& check) { checker.check_twins(check); }))
    return;
  internal::SelfTestUpdate update;
  update.set_done(true);
  report(update);
}

}  // namespace hone::self_test
