#include "client/cli/private_service.h"

#include <absl/strings/str_split.h>
#include <spdlog/spdlog.h>

#include <cstdlib>
#include <thread>

#include "client/cli/scorer.h"
#include "common/base/process.h"
#include "common/base/stop.h"
#include "common/spec/resolve.h"
#include "common/tasks/devices.h"
#include "data/prepare/token_cache.h"

namespace hone::cli {
namespace {

using namespace std::chrono_literals;

v1::JobSpec resolved_spec(v1::Job job) {
  spec::resolve(job);
  return job.spec();
}

std::string devices_for(const v1::JobSpec& spec) {
  const bool needs_cpu_slots =
      spec.backend() == "cpu" || (spec.num_processes() > 1 && find_accelerators().empty());
  return needs_cpu_slots
             ? fmt::to_string(fmt::join(std::vector<std::string>(spec.num_processes(), "cpu"), ","))
             : "auto";
}

// Lets the job save before the run ends. The job may have just ended by itself.
void pause_for_exit(const client::Client& client, const std::string& job) try {
  if (client.pause(job).step() > 0)
    spdlog::info("\nsaving at the end of this step; interrupt again to quit at once");
} catch (const Error& error) {
  spdlog::debug("{}", error.what());
}

void wait_for_worker(const client::Client& client, const std::stop_token& stop) {
  for (;; sleep_for(10ms, stop)) {
    try {
      if (!client.workers().empty()) return;
    } catch (const Error& error) {
      if (error.code() != Code::kUnavailable) throw;
    }
  }
}

}  // namespace

void run_privately(
    v1::Job job, const std::vector<client::LocalInput>& inputs, const fs::path& scratch,
    const Options& options,
    const std::function<void(const client::Client&, const v1::WatchJobResponse&)>& on_news,
    const std::function<void(const client::Client&, const v1::Job&)>& on_end) {
  const std::stop_token& stop = options.stop;
  // A socket's path must be short, so it does not go with the files.
  const TemporaryFolder meeting_place;
  const TemporaryFolder files(scratch);
  const fs::path socket = meeting_place.path() / "socket";
  const std::string address = "unix:" + socket.string();
  // A device that is not there is refused in this program's own words.
  if (!options.device.empty()) find_devices(absl::StrSplit(options.device, ','));

  // The worker is this user's own, so its cache may hold what their token fetches.
  const v1::JobSpec spec = resolved_spec(job);
  if (spec.has_hub_token()) ::setenv("HF_TOKEN", spec.hub_token().c_str(), 1);
  job.mutable_spec()->clear_hub_token();
  // The two are watched below, so the lease need not be short, and a suspended machine loses
  // nothing.
  Process server(sibling_program("hone-server"),
                 {"--listen", address, "--metrics_listen", "none", "--http_listen", "none",
                  "--stall_seconds", "1800", "--max_attempts", "3", "--data_dir",
                  files.path() / "server", "--lease_seconds", "1e8", "--log_level", "error"});
  while (!fs::exists(socket) && server.running()) std::this_thread::sleep_for(2ms);
  Process worker(
      sibling_program("hone-worker"),
      {"--server", address, "--work_dir", files.path() / "worker", "--model_root", "/", "--device",
       options.device.empty() ? devices_for(spec) : options.device, "--share_hub_login",
       "--max_dataset_size", "0", "--threads", std::to_string(options.threads), "--log_level",
       "warning", "--token_cache", data::default_token_cache()});

  const std::stop_source calls;
  std::optional<std::stop_callback<std::function<void()>>> on_stop;
  on_stop.emplace(stop, [&] { calls.request_stop(); });
  const std::jthread watchdog([&](const std::stop_token& done) {
    while (server.running() && worker.running()) {
      if (!sleep_for(100ms, done)) return;
    }
    calls.request_stop();
  });

  try {
    const client::Client client({address}, calls.get_token());
    wait_for_worker(client, calls.get_token());
    const v1::Job queued = client.submit(job, inputs);
    const std::string& name = queued.name();
    std::optional<Scorer> scorer;
    if (spec.has_reward_command())
      scorer.emplace(client::Endpoint{address}, queued, spec.reward_command(), calls.get_token());
    on_stop.reset();
    const std::stop_callback save_first(stop, [&] { pause_for_exit(client, name); });
    on_end(client, client.watch(name, true, [&](const v1::WatchJobResponse& news) {
      v1::WatchJobResponse shown = news;
      if (news.job().obstacle() == spec::kAwaitsScorer) shown.mutable_job()->clear_obstacle();
      on_news(client, shown);
      // By then it has saved.
      if (scorer && news.job().state() == v1::Job::QUEUED) scorer->check();
      // No other worker will come, and nobody will make room on the disk.
      if (!shown.job().obstacle().empty())
        refuse("the job cannot run here: {}", news.job().obstacle());
      for (const v1::Event& event : news.events()) {
        if (event.state_change().state() == v1::Job::PAUSED) fail(Code::kCancelled, "interrupted");
      }
    }));
  } catch (const Error& error) {
    if (error.code() != Code::kCancelled || stop.stop_requested()) throw;
    if (!server.running()) fail(Code::kInternal, "hone-server {}", server.wait());
    if (!worker.running()) fail(Code::kInternal, "hone-worker {}", worker.wait());
    throw;
  }
}

}  // namespace hone::cli
