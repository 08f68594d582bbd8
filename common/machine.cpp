#include "common/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>

#include "common/channel.h"
#include "common/error.h"
#include "common/process.h"
#include "hone/internal/task.pb.h"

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

std::vector<v1::Device> find_accelerators() {
  auto [ours, theirs] = Channel::make_pair();
  Process trainer(sibling_program("hone-trainer"), {"devices"}, std::move(theirs));
  internal::Devices devices;
  if (!Channel(std::move(ours)).receive(devices)) {
    fail(Code::kInternal, "hone-trainer could not list the devices: it {}", trainer.wait());
  }
  return {devices.accelerators().begin(), devices.accelerators().end()};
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

std::vector<v1::Device> find_devices(const std::vector<std::string>& names) {
  const std::int64_t cpu_slots = std::ranges::count(names, "cpu");
  std::vector<v1::Device> unused;
  if (cpu_slots < std::ssize(names)) unused = find_accelerators();
  if (names == std::vector<std::string>{"auto"})
    return unused.empty() ? find_devices({"cpu"}) : unused;

  std::vector<v1::Device> devices;
  for (const std::string& name : names) {
    if (name == "cpu") {
      v1::Device& cpu = devices.emplace_back();
      cpu.set_id(name);
      cpu.set_memory_bytes(usable_memory() / cpu_slots);
      continue;
    }
    const auto found = std::ranges::find_if(unused, [&](const v1::Device& device) {
      return device.id() == name || device.id() == name + ":0";
    });
    if (found == unused.end()) {
      std::vector<std::string> offered = {"cpu"};
      for (const v1::Device& device : unused) offered.push_back(device.id());
      refuse("--device: {} is not on this machine, or is named twice; it has {}", name,
             fmt::join(offered, ", "));
    }
    devices.push_back(*found);
    unused.erase(found);
  }
  return devices;
}

}  // namespace hone
