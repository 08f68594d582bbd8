#include "worker/agent/proven_devices.h"

#include <spdlog/spdlog.h>

#include <future>
#include <map>

#include "common/base/error.h"
#include "common/base/stopwatch.h"

namespace hone::agent {
namespace {

Verdict verdict_on(const LocalDevice& device, double seconds_for_a_check,
                   const std::stop_token& stop) {
  std::optional<Verdict> verdict = find_verdict(device);
  if (!verdict) {
    const Stopwatch watch;
    verdict = run_self_test(device, seconds_for_a_check, stop);
    spdlog::info("the self-test of {} took {:.1f} s", device.offered.id(), watch.seconds());
  }
  for (const Verdict::Check& check : verdict->checks()) {
    if (!has_passed(check))
      spdlog::error("{} failed the self-test on {}: {}", check.name(), device.offered.id(),
                    check.detail());
  }
  return *verdict;
}

}  // namespace

std::vector<ProvenDevice> prove(const std::vector<LocalDevice>& devices, double seconds_for_a_check,
                                const std::stop_token& stop) {
  // Cards are tested side by side, and the slots of a CPU share one test.
  const auto key_of = [](const LocalDevice& device) {
    return std::pair(device.trainer, device.offered.id());
  };
  std::map<std::pair<fs::path, std::string>, std::shared_future<Verdict>> verdicts;
  for (const LocalDevice& device : devices) {
    if (!verdicts.contains(key_of(device)))
      verdicts[key_of(device)] =
          std::async(std::launch::async, verdict_on, device, seconds_for_a_check, stop);
  }

  std::vector<ProvenDevice> proven;
  std::vector<std::string> faults;
  for (const LocalDevice& device : devices) {
    const Verdict& verdict = verdicts.at(key_of(device)).get();
    if (const auto reason = why_unusable(verdict)) {
      faults.push_back(fmt::format("{} is not offered, as {}", device.offered.id(), *reason));
      continue;
    }
    proven.push_back({device, verdict});
    for (const Verdict::Check& check : verdict.checks()) {
      if (!has_passed(check)) proven.back().offered.add_failed_kernels(check.name());
    }
  }
  if (proven.empty()) fail(Code::kFailedPrecondition, "{}", fmt::join(faults, "; "));
  for (const std::string& fault : faults) spdlog::error("{}", fault);
  return proven;
}

}  // namespace hone::agent
