// The cores and the memory of this machine.
#pragma once

#include <cstdint>
#include <string>

namespace hone {

// The cores that this process may really use, going by its affinity and its cgroup.
int usable_cores();
// For each of so many jobs at once: OMP_NUM_THREADS, or else a share of those cores.
int threads_for(int jobs);
// The same for its memory, in bytes.
std::int64_t usable_memory();

// The most that a process has held since it started, or since `clear_refs` was told to forget.
std::int64_t peak_resident_bytes(const std::string& process = "self");
std::int64_t resident_bytes();

}  // namespace hone
