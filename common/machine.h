// What this machine offers to jobs.
#pragma once

#include <string>
#include <vector>

#include "hone/v1/job.pb.h"

namespace hone {

// The cores that this process may really use, going by its affinity and its cgroup.
int usable_cores();
// The same for its memory, in bytes.
std::int64_t usable_memory();

// The most that a process has held since it started, or since `clear_refs` was told to forget.
std::int64_t peak_resident_bytes(const std::string& process = "self");
std::int64_t resident_bytes();

// The devices other than the CPU. Only hone-trainer links LibTorch, so it is started to ask.
std::vector<v1::Device> find_accelerators();

// The devices that `--device` names. `auto` is every accelerator, or else the CPU. CPU slots share
// the machine's memory evenly. Refuses a device that is not there.
std::vector<v1::Device> find_devices(const std::vector<std::string>& names);

}  // namespace hone
