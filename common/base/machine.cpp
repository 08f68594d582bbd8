#include "common/base/machine.h"

#include <absl/strings/numbers.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>

#include "common/base/error.h"
#include "common/base/text.h"

namespace hone {
namespace {

std::int64_t status_bytes(const std::string& process, const std::string& label) {
  std::ifstream status("/proc/" + process + "/status");
  std::int64_t kib = 0;
  for (std::string word; status >> word;) {
    if (word == label && status >> kib) break;
  }
  return kib * 1024;
}

}  // namespace

// A cgroup's file holds `max`, which is no number, when there is no limit.
std::int64_t usable_memory() {
  const std::int64_t physical = ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGE_SIZE);
  std::int64_t limit = 0;
  return std::ifstream("/sys/fs/cgroup/memory.max") >> limit ? std::min(limit, physical) : physical;
}

std::int64_t peak_resident_bytes(const std::string& process) {
  return status_bytes(process, "VmHWM:");
}

std::int64_t resident_bytes() { return status_bytes("self", "VmRSS:"); }

int threads_for(int jobs) {
  // OpenMP's variable may list a number for each level of nesting.
  const std::string asked = environment("OMP_NUM_THREADS").value_or("");
  if (asked.empty()) return std::max(usable_cores() / jobs, 1);
  int threads = 0;
  if (!absl::SimpleAtoi(asked.substr(0, asked.find(',')), &threads) || threads < 1)
    refuse("OMP_NUM_THREADS must be a whole number from 1, got '{}'", asked);
  return threads;
}

int usable_cores() {
  cpu_set_t allowed;
  const int cores = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : static_cast<int>(::sysconf(_SC_NPROCESSORS_ONLN));
  double quota = 0;
  double period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) return cores;
  return std::clamp(static_cast<int>(std::lround(quota / period)), 1, cores);
}

}  // namespace hone
