// Has a device prove each tuned operation against its twin. The checks run in the trainer
// (worker/self_test/), as a fault on a GPU spoils its process: after a crash a new one goes on.
#pragma once

#include <optional>
#include <stop_token>

#include "common/tasks/devices.h"
#include "hone/internal/self_test.pb.h"

namespace hone {

using internal::Verdict;

// The two checks that are not of a tuned operation. The first is of the device's plainest work, and
// the last of the twins that stand in for what has failed.
inline constexpr const char* kDeviceCheck = "device";
inline constexpr const char* kTwinsCheck = "twins";
// What a check may take, with the start of its process.
inline constexpr double kSecondsForACheck = 120;

// Runs it, and keeps the verdict in the user's cache if that can be written.
Verdict run_self_test(const LocalDevice& device, double seconds_for_a_check,
                      const std::stop_token& stop);
// The cached verdict, if there is one for this card, driver and build.
std::optional<Verdict> find_verdict(const LocalDevice& device);

inline bool has_passed(const Verdict::Check& check) {
  return check.outcome() == Verdict::Check::PASSED;
}
// If no job may run on the device.
std::optional<std::string> why_unusable(const Verdict& verdict);

}  // namespace hone
