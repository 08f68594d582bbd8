#include "common/tasks/self_test.h"

#include <spdlog/spdlog.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "common/base/channel.h"
#include "common/base/hash.h"
#include "common/base/log.h"
#include "common/base/nvml.h"
#include "common/base/process.h"
#include "common/base/proto_json.h"
#include "common/base/stop.h"
#include "common/base/text.h"
#include "hone/build_settings.h"

namespace hone {
namespace {

using Check = Verdict::Check;

// A virtual machine may hide instructions that its model has, so they are part of the name.
std::string describe_cpu() {
  std::string model = "cpu";
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const std::string_view value = stripped(std::string_view(line).substr(line.find(':') + 1));
    if (line.starts_with("model name")) model = value;
    if (line.starts_with("flags")) return fmt::format("{}, features {:.8}", model, sha256(value));
  }
  return model;
}

std::string describe_driver(const LocalDevice& device) try {
  if (device.offered.uuid().empty()) return device.runtime;
  return fmt::format("{}, driver {}", device.runtime, Nvml().driver_version());
} catch (const Error&) {
  return device.runtime;
}

Verdict without_checks(const LocalDevice& device) {
  const v1::Device& offered = device.offered;
  Verdict verdict;
  verdict.set_card(offered.id() == "cpu"
                       ? describe_cpu()
                       : fmt::format("{}, compute capability {:.1f}", offered.description(),
                                     offered.compute_capability() / 10.0));
  verdict.set_driver(describe_driver(device));
  verdict.set_build(fmt::format("{} ({:.16})", HONE_VERSION, sha256_of_file(device.trainer)));
  return verdict;
}

// One card of a kind may be faulty and its neighbours sound.
fs::path cached_at(const LocalDevice& device, const Verdict& verdict) {
  const std::string& uuid = device.offered.uuid();
  const std::string key =
      fmt::format("{}\n{}\n{}\n{}", verdict.card(), uuid.empty() ? device.offered.id() : uuid,
                  verdict.driver(), verdict.build());
  return user_cache_folder() / "self-test" / (sha256(key) + ".json");
}

void keep(const LocalDevice& device, const Verdict& verdict) try {
  const auto may_pass_later = [](const Check& check) {
    return check.outcome() == Check::TIMED_OUT || check.outcome() == Check::OUT_OF_MEMORY;
  };
  const fs::path file = cached_at(device, verdict);
  if (why_unusable(verdict) || std::ranges::any_of(verdict.checks(), may_pass_later)) {
    fs::remove(file);
    return;
  }
  make_folder(file.parent_path());
  write_message(file, verdict);
} catch (const std::exception& error) {
  spdlog::debug("the self-test's verdict is not cached: {}", error.what());
}

// Adds what one process finds. Returns whether it got to the end.
bool run_one_process(const LocalDevice& device, Verdict& verdict, double seconds,
                     const std::stop_token& stop) {
  auto [ours, theirs] = Channel::make_pair();
  std::vector<std::string> arguments = log_flags();
  arguments.emplace_back("self-test");
  Process process(device.trainer, arguments, std::move(theirs));
  Channel channel(std::move(ours));
  const std::stop_callback on_stop(stop, [&] { process.signal(SIGKILL); });
  internal::SelfTestRequest request;
  request.set_device(device.offered.id());
  *request.mutable_verdict() = verdict;
  channel.send(request);

  Check unfinished;
  unfinished.set_name(kDeviceCheck);
  unfinished.set_outcome(Check::CRASHED);
  for (internal::SelfTestUpdate update;;) {
    const std::jthread limit([&](const std::stop_token& in_time) {
      if (!sleep_for(std::chrono::duration<double>(seconds), in_time)) return;
      unfinished.set_outcome(Check::TIMED_OUT);
      process.signal(SIGKILL);
    });
    if (!channel.receive(update)) break;
    if (update.has_done()) return true;
    if (update.has_begins()) unfinished.set_name(update.begins());
    if (!update.has_check()) continue;
    *verdict.add_checks() = update.check();
    if (!has_passed(update.check())) return false;
  }
  throw_if_stopped(stop);
  unfinished.set_detail(unfinished.outcome() == Check::TIMED_OUT
                            ? fmt::format("it took over {:g} s", seconds)
                            : "its process " + process.wait());
  *verdict.add_checks() = unfinished;
  return false;
}

}  // namespace

Verdict run_self_test(const LocalDevice& device, double seconds_for_a_check,
                      const std::stop_token& stop) {
  Verdict verdict = without_checks(device);
  while (!run_one_process(device, verdict, seconds_for_a_check, stop) && !why_unusable(verdict)) {
  }
  keep(device, verdict);
  return verdict;
}

std::optional<Verdict> find_verdict(const LocalDevice& device) try {
  Verdict verdict;
  read_message(cached_at(device, without_checks(device)), verdict);
  return verdict.checks().empty() ? std::nullopt : std::optional(verdict);
} catch (const Error&) {
  return std::nullopt;
}

std::optional<std::string> why_unusable(const Verdict& verdict) {
  for (const Check& check : verdict.checks()) {
    if (has_passed(check)) continue;
    if (check.name() == kDeviceCheck) return "it fails at plain arithmetic: " + check.detail();
    if (check.name() == kTwinsCheck)
      return "an operation and its plain twin both fail on it: " + check.detail();
  }
  return std::nullopt;
}

}  // namespace hone
