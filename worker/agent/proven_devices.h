#pragma once

#include "common/tasks/self_test.h"

namespace hone::agent {

struct ProvenDevice : LocalDevice {
  Verdict verdict;
};

// Runs the self-test on each device that has no cached verdict, and logs what has failed. A device
// that is unusable is left out; throws if that leaves none.
std::vector<ProvenDevice> prove(const std::vector<LocalDevice>& devices, double seconds_for_a_check,
                                const std::stop_token& stop);

}  // namespace hone::agent
