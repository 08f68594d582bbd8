#include <ATen/Parallel.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include "common/base/channel.h"
#include "common/base/process.h"
#include "common/base/program.h"
#include "common/base/text.h"
#include "worker/engine/device.h"
#include "worker/engine/device_memory.h"
#include "worker/export/export.h"
#include "worker/generate/chat.h"
#include "worker/generate/generation.h"
#include "worker/self_test/checks.h"
#include "worker/train/train_loop.h"

namespace hone::train {
namespace {

// LibTorch's errors carry a stack trace, which is no message for a user.
v1::Summary run_task(const Task& task, Reporter& reporter, KeptWeights& kept) try {
  spdlog::info("{}: process {} with {} threads", task.job().name(), ::getpid(), task.threads());
  if (task.job().kind() == v1::Job::EXPORT) {
    // It runs on the host, whatever its device.
    const OffDevice on_the_host;
    at::set_num_threads(task.threads());
    exports::run_export(task, reporter);
    return {};
  }
  const auto run = task.job().kind() == v1::Job::CHAT       ? run_chats
                   : task.job().kind() == v1::Job::GENERATE ? run_generation
                                                            : run_training;
  run(task, reporter, kept);
  release_free_memory(at::Device(task.device().id()));
  return {};
} catch (const c10::OutOfMemoryError&) {
  fail(Code::kFailedPrecondition,
       "{} ran out of memory, of which the job may have {}; `hone check` shows what takes it",
       task.device().id(), format_bytes(task.device().memory_bytes()));
} catch (const c10::Error& error) {
  spdlog::debug("{}", error.what());
  fail(Code::kInternal, "LibTorch: {}", error.what_without_backtrace());
}

void send_devices() { Channel(Descriptor(Process::kPassedDescriptor)).send(list_accelerators()); }

void serve_self_test() {
  Channel channel{Descriptor(Process::kPassedDescriptor)};
  internal::SelfTestRequest request;
  if (!channel.receive(request)) refuse("this command is only for hone and hone-worker to start");
  const at::Device device(request.device());
  at::set_num_threads(1);
  self_test::run_checks(
      device, request.verdict(), [&] { configure_device(device, v1::JobSpec(), INT64_MAX); },
      [&](const internal::SelfTestUpdate& update) { channel.send(update); });
}

}  // namespace
}  // namespace hone::train

int main(int argc, char** argv) {
  CLI::App app("Runs one job after another on one device. hone-worker starts it.", "hone-trainer");
  app.require_subcommand(1);
  hone::add_log_flags(app);
  app.add_subcommand("run", "Run the jobs that the worker sends")->callback([] {
    hone::train::KeptWeights kept;
    hone::serve_tasks([&](const auto& task, auto& reporter) {
      return hone::train::run_task(task, reporter, kept);
    });
  });
  app.add_subcommand("self-test", "Check a device's tuned operations against their twins")
      ->callback(hone::train::serve_self_test);
  app.add_subcommand("devices", "Send the worker the list of accelerators")
      ->callback(hone::train::send_devices);
  return hone::run_program(app, argc, argv, [] { return 0; });
}
