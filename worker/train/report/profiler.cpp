#include "worker/train/report/profiler.h"

#include <ATen/DeviceAccelerator.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include "worker/train/report/profile_table.h"

namespace hone::train {
namespace {

namespace kineto = torch::autograd::profiler;

constexpr std::int64_t kWarmUpSteps = 2;
constexpr std::int64_t kTracedSteps = 3;

// On a card, what counts is its kernels; the host's operators only queue them.
std::vector<Activity> activities_on(at::Device device, const kineto::ProfilerResult& result) {
  std::vector<Activity> activities;
  for (const kineto::KinetoEvent& event : result.events()) {
    if (event.deviceType() != device.type()) continue;
    const std::uint64_t lane = device.is_cpu() ? event.startThreadId() : event.deviceResourceId();
    const auto start = static_cast<std::int64_t>(event.startNs() - result.trace_start_ns());
    activities.push_back(
        {c10::demangle(event.name().c_str()), lane, start / 1e9, event.durationNs() / 1e9});
  }
  return activities;
}

}  // namespace

Profiler::~Profiler() {
  if (tracing_) kineto::disableProfiler();
}

void Profiler::wait_for_device() const {
  if (!device_.is_cpu()) at::accelerator::synchronizeDevice(device_.index());
}

void Profiler::before_step(std::int64_t step) {
  if (tracing_) last_step_ = step;
  if (!task_.job().spec().profile() || task_.rank() > 0 || first_step_ > 0) return;
  if (steps_seen_++ < kWarmUpSteps && step < task_.job().summary().total_steps()) return;

  std::set<kineto::ActivityType> kinds = {kineto::ActivityType::CPU};
  if (device_.is_cuda()) kinds.insert(kineto::ActivityType::CUDA);
  // The profiler would report the lack of a card as an error.
  if (device_.is_cpu()) ::setenv("KINETO_LOG_LEVEL", "6", /*replace=*/0);
  const kineto::ProfilerConfig config(kineto::ProfilerState::KINETO, /*report_input_shapes=*/true);
  wait_for_device();
  kineto::prepareProfiler(config, kinds);
  kineto::enableProfiler(config, kinds);
  first_step_ = last_step_ = step;
  tracing_.emplace();
}

bool Profiler::has_enough() const {
  return tracing_ && last_step_ - first_step_ + 1 >= kTracedSteps;
}

void Profiler::finish() {
  if (!tracing_) return;
  wait_for_device();
  const double seconds = std::exchange(tracing_, std::nullopt)->seconds();
  const auto result = kineto::disableProfiler();
  const fs::path folder = make_folder(fs::path(task_.output_dir()) / "profile");
  result->save(folder / "trace.json");

  const std::int64_t steps = last_step_ - first_step_ + 1;
  const ProfileTable table = tabulate(activities_on(device_, *result), seconds, steps);
  const std::string summary =
      fmt::format("steps {} to {} took {:.2f} ms each on {}, with the profiler on:\n{}",
                  first_step_, last_step_, 1000 * seconds / steps, device_.str(), table.by_kind);
  write_file(folder / "summary.txt", summary + "\n" + table.by_name);
  reporter_.info("{}", std::string_view(summary).substr(0, summary.size() - 1));
}

}  // namespace hone::train
