#include <spdlog/spdlog.h>
#include <unistd.h>

#include "common/base/hash.h"
#include "common/base/health_file.h"
#include "common/base/listener.h"
#include "common/base/machine.h"
#include "common/base/program.h"
#include "common/base/stop.h"
#include "common/base/text.h"
#include "data/staging/preparation.h"
#include "worker/agent/claim_loop.h"

namespace hone::agent {
namespace {

struct Flags {
  std::string server = rpc::kDefaultAddress;
  std::string credentials;
  std::string work_dir = "hone-work";
  std::vector<std::string> devices = {"auto"};
  std::vector<std::string> labels;
  std::string model_root;
  std::string rank_address;
  std::int64_t max_device_memory = 0;
  int threads = 0;
  std::int64_t cache_size = std::int64_t{100} << 30;
  std::int64_t max_dataset_size = std::int64_t{100} << 30;
  bool share_hub_login = false;
  std::optional<std::string> token_cache;
  std::optional<std::int64_t> feature_cache;
  double stop_seconds = 300;
  double idle_seconds = 60;
  double self_test_seconds = kSecondsForACheck;
  std::optional<double> exit_when_idle;
};

v1::Worker describe_worker(const Flags& flags) {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  v1::Worker worker;
  worker.set_name(fmt::format("workers/{}-{:.6}", host.data(), random_id()));
  worker.mutable_labels()->Add(flags.labels.begin(), flags.labels.end());
  if (!flags.model_root.empty()) worker.set_model_root(fs::canonical(flags.model_root));
  // An address that is not this machine's would otherwise fail each job that it gets.
  if (!flags.rank_address.empty()) worker.set_rank_address(Listener(flags.rank_address).address());
  return worker;
}

std::vector<ProvenDevice> devices_to_offer(const Flags& flags, const std::stop_token& stop) {
  std::vector<ProvenDevice> devices =
      prove(find_devices(flags.devices), flags.self_test_seconds, stop);
  for (ProvenDevice& device : devices) {
    if (flags.max_device_memory > 0)
      device.offered.set_memory_bytes(
          std::min(device.offered.memory_bytes(), flags.max_device_memory));
  }
  return devices;
}

std::optional<hub::Settings> login_to_share(const Flags& flags) {
  hub::Settings own = hub::Settings::from_environment();
  if (flags.share_hub_login) return own;
  if (!own.token.empty() || own.offline)
    spdlog::info(
        "jobs get neither this account's Hub token nor its cache {} without --share_hub_login",
        own.cache.string());
  return std::nullopt;
}

// A thread that has finished its share spins until the others have. OpenMP's usual wait is so long
// that it keeps them from a core that another program leaves.
void shorten_openmp_waits() {
  if (!environment("OMP_WAIT_POLICY")) ::setenv("GOMP_SPINCOUNT", "1000", /*overwrite=*/0);
}

void work(const Flags& flags) {
  shorten_openmp_waits();
  const std::stop_token stop = stop_on_signal();
  rpc::set_up_grpc();
  // Without it, every job that this worker took would fail.
  sibling_program("hone-trainer");
  v1::Worker identity = describe_worker(flags);
  const fs::path folder = fs::canonical(make_private_folder(flags.work_dir));
  const File lock = File::for_reading(folder);
  if (!lock.try_lock())
    refuse("another worker is using {}; give each its own --work_dir", flags.work_dir);
  // The folder itself may have been there, and open to others.
  make_private_folder(folder / "cache");
  remove_temporary_folders(make_private_folder(folder / "jobs"));

  const std::vector<ProvenDevice> devices = devices_to_offer(flags, stop);
  for (const ProvenDevice& device : devices) *identity.add_devices() = device.offered;
  const int slots = identity.devices_size();
  const Context context{
      .identity = identity,
      .devices = devices,
      .work_dir = folder,
      .threads = flags.threads > 0 ? flags.threads : threads_for(slots),
      .snapshot_bytes = usable_memory() / slots / 4,
      .feature_cache_bytes = flags.feature_cache.value_or(usable_memory() / slots / 8),
      .stop_seconds = flags.stop_seconds,
      .idle_seconds = flags.idle_seconds,
      .cache_bytes = flags.cache_size,
      .token_cache = flags.token_cache,
      .shared_login = login_to_share(flags),
      .dataset_bytes = flags.max_dataset_size,
      .connection =
          rpc::Connection(flags.server, rpc::Credentials::read(flags.credentials), std::nullopt)};
  context.cache.trim(context.cache_bytes);
  for (const v1::Device& device : identity.devices()) {
    spdlog::info("{} offers {} to {}", identity.name(), device.id(), flags.server);
  }
  run_claim_loop(context, flags.exit_when_idle, stop);
}

void add_flags(CLI::App& app, Flags& flags) {
  app.add_option("--server", flags.server, "The server's HOST:PORT, or several with commas");
  app.add_option("--credentials", flags.credentials, "A folder with ca.crt and a worker's token");
  app.add_option("--work_dir", flags.work_dir, "The folder for running jobs and the cache");
  app.add_option("--device", flags.devices,
                 "auto, or a list of cpu, cuda:N and standin; each runs one job or rank")
      ->delimiter(',');
  app.add_option("--labels", flags.labels, "A list, for jobs' worker_labels")->delimiter(',');
  app.add_option("--model_root", flags.model_root,
                 "Jobs may read models in place under this folder")
      ->check(CLI::ExistingDirectory);
  app.add_option(
      "--rank_address", flags.rank_address,
      "This machine's address on a private network, which lets it share a job with other workers");
  app.add_option("--max_device_memory", flags.max_device_memory,
                 "The most that a job's tensors may take of a device, such as 20GiB")
      ->transform(as_bytes());
  app.add_option(
         "--threads", flags.threads,
         "For each job; 0 takes OMP_NUM_THREADS, or shares the usable cores among the devices")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--cache_size", flags.cache_size,
                 "The most to keep of models, data sets and tokens that no job is using")
      ->transform(as_bytes())
      ->default_str("100GiB");
  app.add_option("--max_dataset_size", flags.max_dataset_size,
                 "The most that one job may fetch of a data set; 0 for any amount")
      ->transform(as_bytes())
      ->default_str("100GiB");
  app.add_flag("--share_hub_login", flags.share_hub_login,
               "Let every job use this account's Hub token, and the Hub cache that Python shares");
  app.add_option("--token_cache", flags.token_cache,
                 "Keep tokenised rows here and not in --work_dir; `none` keeps none");
  app.add_option("--feature_cache", flags.feature_cache,
                 "The most of the host's memory in which a job keeps a frozen tower's features; "
                 "unset, the devices share an eighth of it")
      ->transform(as_bytes());
  app.add_option("--stop_seconds", flags.stop_seconds, "How long jobs have to save after SIGTERM")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--idle_seconds", flags.idle_seconds,
                 "How long a trainer stays up with its frozen weights, for the next job")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--self_test_seconds", flags.self_test_seconds,
                 "How long one operation may take in a device's self-test")
      ->check(CLI::PositiveNumber);
  app.add_option("--exit_when_idle", flags.exit_when_idle,
                 "Exit after this many seconds without a job")
      ->check(CLI::PositiveNumber);
  add_log_flags(app);
}

}  // namespace
}  // namespace hone::agent

int main(int argc, char** argv) {
  hone::agent::Flags flags;
  CLI::App app("Takes jobs from a server and runs them on this machine's devices.", "hone-worker");
  app.option_defaults()->always_capture_default();
  app.require_subcommand(0, 1)->fallthrough();
  hone::agent::add_flags(app, flags);
  const CLI::App* health =
      app.add_subcommand("health", "Exit 0 only if a worker is at work in --work_dir");
  const CLI::App* child = app.add_subcommand("prepare")->group("");

  return hone::run_program(app, argc, argv, [&] {
    if (child->parsed()) {
      hone::data::serve_preparations(hone::data::Weights::kFetch);
    } else if (health->parsed()) {
      hone::HealthFile::check(flags.work_dir);
    } else {
      hone::agent::work(flags);
    }
    return 0;
  });
}
