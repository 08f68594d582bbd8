// The devices that this machine offers to jobs.
#pragma once

#include <string>
#include <vector>

#include "common/base/files.h"
#include "hone/v1/job.pb.h"

namespace hone {

struct LocalDevice {
  v1::Device offered;
  // The program that runs jobs on it.
  fs::path trainer;
  // The versions of LibTorch and the driver, as that program sees them. Empty for a CPU.
  std::string runtime;
};

// The devices other than the CPU, also those that are too old. Only hone-trainer links LibTorch, so
// it is started to ask.
std::vector<LocalDevice> find_accelerators();

// The devices that `--device` names. `auto` is every accelerator that is not too old, or else the
// CPU. CPU slots share the machine's memory evenly. `standin` or `standin:CARD` is a card of the
// stand-in device, which a build with the tests has. Refuses a device that is not there or too old.
std::vector<LocalDevice> find_devices(const std::vector<std::string>& names);

}  // namespace hone
