#include "common/tasks/devices.h"

#include <spdlog/spdlog.h>

#include "common/base/channel.h"
#include "common/base/error.h"
#include "common/base/jobs.h"
#include "common/base/machine.h"
#include "common/base/process.h"
#include "hone/internal/task.pb.h"

namespace hone {
namespace {

constexpr std::string_view kStandin = "standin";

std::vector<LocalDevice> ask_for_devices(const fs::path& trainer) {
  auto [ours, theirs] = Channel::make_pair();
  Process process(trainer, {"devices"}, std::move(theirs));
  internal::Devices answer;
  if (!Channel(std::move(ours)).receive(answer))
    fail(Code::kInternal, "hone-trainer could not list the devices: it {}", process.wait());
  std::vector<LocalDevice> devices;
  for (const v1::Device& device : answer.accelerators())
    devices.push_back({device, trainer, answer.runtime()});
  return devices;
}

std::optional<std::string> why_too_old(const v1::Device& device) {
  const int capability = device.compute_capability();
  if (capability == 0 || capability >= kTuring) return std::nullopt;
  return fmt::format("{} ({}) has compute capability {:.1f}, and Hone needs {:.1f}, as a T4 has",
                     device.id(), device.description(), capability / 10.0, kTuring / 10.0);
}

// Each is a process's own, so one may be named any number of times.
LocalDevice find_standin(const std::string& name) try {
  const std::vector<LocalDevice> cards = ask_for_devices(sibling_program("hone-trainer-standin"));
  std::vector<std::string> names;
  for (const LocalDevice& card : cards) {
    if (name == kStandin || name == card.offered.description()) return card;
    names.push_back(card.offered.description());
  }
  refuse("--device: {} is none of {}", name, fmt::join(names, ", "));
} catch (const Error& error) {
  if (error.code() != Code::kNotFound) throw;
  refuse("--device: the stand-in is only in a build with CUDA and the tests: {}", error.what());
}

LocalDevice take_accelerator(const std::string& name, std::vector<LocalDevice>& unused) {
  std::vector<std::string> ids = {"cpu"};
  for (auto device = unused.begin(); device != unused.end(); ++device) {
    const std::string& id = ids.emplace_back(device->offered.id());
    if (id != name && id != name + ":0") continue;
    LocalDevice found = *device;
    unused.erase(device);
    return found;
  }
  refuse("--device: {} is not on this machine, or is named twice; it has {}", name,
         fmt::join(ids, ", "));
}

std::vector<LocalDevice> find_automatically() {
  std::vector<LocalDevice> devices = find_accelerators();
  std::erase_if(devices, [](const LocalDevice& device) {
    const auto reason = why_too_old(device.offered);
    if (reason) spdlog::warn("a GPU is not used: {}", *reason);
    return reason.has_value();
  });
  return devices.empty() ? find_devices({"cpu"}) : devices;
}

}  // namespace

std::vector<LocalDevice> find_accelerators() {
  return ask_for_devices(sibling_program("hone-trainer"));
}

std::vector<LocalDevice> find_devices(const std::vector<std::string>& names) {
  if (names == std::vector<std::string>{"auto"}) return find_automatically();
  std::optional<std::vector<LocalDevice>> unused;
  std::vector<LocalDevice> devices;
  for (const std::string& name : names) {
    if (name == "cpu") {
      v1::Device cpu;
      cpu.set_id(name);
      cpu.set_memory_bytes(usable_memory() / std::ranges::count(names, "cpu"));
      devices.push_back({cpu, sibling_program("hone-trainer")});
    } else if (name.starts_with(kStandin)) {
      devices.push_back(find_standin(name));
    } else {
      if (!unused) unused = find_accelerators();
      devices.push_back(take_accelerator(name, *unused));
    }
    if (const auto reason = why_too_old(devices.back().offered)) refuse("--device: {}", *reason);
  }
  return devices;
}

}  // namespace hone
