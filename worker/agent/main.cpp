#include <spdlog/spdlog.h>
#include <unistd.h>

#include <thread>

#include "common/hash.h"
#include "common/program.h"
#include "common/safetensors.h"
#include "common/spec/resolve.h"
#include "common/stop.h"
#include "data/prepare.h"
#include "worker/agent/assignment.h"
#include "worker/agent/machine.h"

namespace hone::agent {
namespace {

using namespace std::chrono_literals;

struct Flags {
  std::string server = rpc::kDefaultAddress;
  std::string work_dir = "hone-work";
  std::vector<std::string> devices = {"auto"};
  std::vector<std::string> labels;
  std::string model_root;
  std::int64_t max_device_memory = 0;
  int threads = 0;
};

v1::Worker describe_worker(const Flags& flags) {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  v1::Worker worker;
  worker.set_name(fmt::format("workers/{}-{:.6}", host.data(), random_id()));
  worker.mutable_labels()->Add(flags.labels.begin(), flags.labels.end());
  if (!flags.model_root.empty()) worker.set_model_root(fs::canonical(flags.model_root));
  for (v1::Device device : find_devices(flags.devices)) {
    if (flags.max_device_memory > 0) {
      device.set_memory_bytes(std::min(device.memory_bytes(), flags.max_device_memory));
    }
    *worker.add_devices() = device;
  }
  return worker;
}

// Takes one job after another for a device or, without one, to prepare.
void run_slot(const Context& context, const std::optional<v1::Device>& device,
              const std::stop_token& stop) {
  v1::ClaimJobRequest request;
  *request.mutable_worker() = context.identity;
  if (device) *request.mutable_device() = *device;
  while (!stop.stop_requested()) {
    try {
      request.set_request_id(random_id());
      const v1::ClaimJobResponse claim =
          context.connection.call(*context.stub, &v1::WorkerService::Stub::ClaimJob, request, stop);
      if (claim.has_job()) carry_out(context, claim, device, stop);
    } catch (const std::exception& error) {
      if (sleep_for(1s, stop)) spdlog::error("cannot claim a job: {}", error.what());
    }
  }
}

// Runs in a child process, so that no file of a job can bring the worker down.
v1::Summary prepare(const Task& task, Reporter& reporter) {
  for (const auto& [key, stem] :
       {std::pair(spec::kModelKey, "model"), std::pair(spec::kAdapterKey, "adapter_model")}) {
    if (const auto folder = find_input(task, key)) const TensorFiles is_whole(*folder, stem);
  }
  return data::prepare(task, reporter);
}

int work(const Flags& flags) {
  const std::stop_token stop = stop_on_signal();
  const v1::Worker identity = describe_worker(flags);
  const fs::path folder = fs::absolute(make_folder(flags.work_dir));
  const File lock = File::for_reading(folder);
  if (!lock.try_lock())
    refuse("another worker is using {}; give each its own --work_dir", flags.work_dir);
  remove_temporary_folders(folder / "jobs");

  const int even_share = std::max(usable_cores() / identity.devices_size(), 1);
  const Context context{.identity = identity,
                        .work_dir = folder,
                        .threads = flags.threads > 0 ? flags.threads : even_share,
                        .hub = hub::Settings::from_environment(),
                        .connection = rpc::Connection(flags.server, std::nullopt)};
  std::vector<std::jthread> slots;
  for (const v1::Device& device : identity.devices()) {
    spdlog::info("{} offers {} to {}", identity.name(), device.id(), flags.server);
    slots.emplace_back([&] { run_slot(context, device, stop); });
  }
  run_slot(context, std::nullopt, stop);
  return 0;
}

}  // namespace
}  // namespace hone::agent

int main(int argc, char** argv) {
  hone::agent::Flags flags;
  CLI::App app("Takes jobs from a server and runs them on this machine's devices.", "hone-worker");
  app.option_defaults()->always_capture_default();
  app.add_option("--server", flags.server, "The server's HOST:PORT")->envname("HONE_SERVER");
  app.add_option("--work_dir", flags.work_dir, "The folder for running jobs and uploaded models");
  app.add_option("--device", flags.devices, "auto, or a list of cpu and cuda:N; each runs one job")
      ->delimiter(',');
  app.add_option("--labels", flags.labels, "A list, for jobs' worker_labels")->delimiter(',');
  app.add_option("--model_root", flags.model_root,
                 "Jobs may read models in place under this folder")
      ->check(CLI::ExistingDirectory);
  app.add_option("--max_device_memory", flags.max_device_memory,
                 "Take and lay out jobs as if no device had more, such as 20GiB")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true));
  app.add_option("--threads", flags.threads,
                 "For each job; 0 shares the usable cores among the devices")
      ->check(CLI::NonNegativeNumber);
  hone::add_log_level_flag(app);
  const CLI::App* child = app.add_subcommand("prepare")->group("");

  return hone::run_program(app, argc, argv, [&] {
    if (!child->parsed()) return hone::agent::work(flags);
    hone::serve_task(hone::agent::prepare);
    return 0;
  });
}
