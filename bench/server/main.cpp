// Loads a real hone-server over loopback, and prints its figures beside their targets. The server,
// the simulated workers and the watchers share the machine. docs/performance.md has the method.
#include <spdlog/spdlog.h>

#include <atomic>
#include <deque>
#include <random>
#include <set>
#include <thread>

#include "bench/server/processor_time.h"
#include "bench/server/simulated_worker.h"
#include "bench/server/stored_jobs.h"
#include "client/client.h"
#include "common/base/hash.h"
#include "common/base/machine.h"
#include "common/base/process.h"
#include "common/base/program.h"
#include "common/base/stop.h"
#include "common/base/stopwatch.h"
#include "common/net/http.h"
#include "hone/v1/worker_service.grpc.pb.h"
#include "server/base/file_limit.h"

namespace hone::bench {
namespace {

struct Flags {
  int jobs = 100'000;
  int rounds = 2000;
  int workers = 100;
  int events_per_second = 10'000;
  int seconds = 20;
  std::int64_t checkpoint_bytes = std::int64_t{2} << 30;
  int steps = 1'000'000;
  int fleet = 0;
  std::string database;
  std::string blob_store;
  std::vector<std::string> parts = {"calls", "events", "page", "costs", "checkpoint"};
  int second_port = 7397;
  int port = 7399;
  int http_port = 7398;
  bool secure = false;
};

void in_threads(int count, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int index = 0; index < count; ++index) threads.emplace_back(work, index);
}

void print_times(const char* subject, std::vector<double> seconds, int target_ms) {
  std::ranges::sort(seconds);
  const auto at = [&](double share) { return 1000 * seconds[(seconds.size() - 1) * share]; };
  fmt::print(
      "{:18} median {:6.2f} ms   p99 {:6.2f} ms   worst {:7.2f} ms   (target: p99 under {} ms)\n",
      subject, at(0.5), at(0.99), at(1), target_ms);
}

// Of the programs that serve, for each of `count` things that `work` does.
void print_cost(const char* subject, double count, const std::function<void()>& work) {
  std::map<std::string, double> before = processor_seconds();
  work();
  std::map<std::string, double> after = processor_seconds();
  fmt::print("{:18} costs", subject);
  for (const char* program : {"hone-server", "postgres", "minio"}) {
    if (after.contains(program))
      fmt::print("  {:9.3f} ms of {}", 1000 * (after[program] - before[program]) / count, program);
  }
  fmt::print("\n");
}

class Bench {
 public:
  explicit Bench(const Flags& flags) : flags_(flags), folder_(fs::current_path()) {
    const fs::path program = sibling_program("hone-server");
    const fs::path secrets = folder_.path() / "secrets";
    if (flags.secure) Process(program, {"init", "--output_dir", secrets}).wait();
    const auto credentials = [&](const char* name) {
      return flags.secure ? (secrets / name).string() : "";
    };
    if (flags.secure) ::setenv("SSL_CERT_FILE", (secrets / "admin" / "ca.crt").c_str(), 1);
    const Stopwatch watch;
    store_jobs({folder_.path() / "data", flags.database, flags.blob_store}, flags.jobs);
    fmt::print("stored {} jobs in {:.0f} s\n", flags.jobs, watch.seconds());

    std::string addresses = start_server("data", flags.port, http_address(), credentials("server"));
    if (!flags.database.empty() && !flags.blob_store.empty())
      addresses += "," + start_server("second", flags.second_port, "none", credentials("server"));
    admin_ = {addresses, rpc::Credentials::read(credentials("admin"))};
    worker_ = {addresses, rpc::Credentials::read(credentials("worker"))};
    for (const auto address : absl::StrSplit(addresses, ','))
      rpc::Connection(std::string(address), admin_.credentials, 60s)
          .call(&v1::AccessService::Stub::GetCaller, v1::GetCallerRequest());
    const rpc::Connection& connection = connection_.emplace(addresses, admin_.credentials, 10s);
    write_file(folder_.path() / "rows", "{}");
    rows_ = describe_file(folder_.path() / "rows", "train_file/rows");
    rpc::Transfers(connection).upload(folder_.path() / "rows", rows_);
  }

  // All its workers claim at once. Each then does what a hone-worker does amid a long step: it
  // beats every second, announces itself every five, and waits for a job to prepare.
  void time_calls_beside_fleet() const {
    std::vector<SimulatedWorker> fleet;
    fleet.reserve(flags_.fleet);
    for (int number = 0; number < flags_.fleet; ++number)
      prepare(fleet.emplace_back(worker_, "fleet", number), "fleet");
    const Stopwatch watch;
    in_threads(flags_.fleet, [&](int number) { fleet[number].claim(true); });
    std::set<std::string> claimed;
    for (const SimulatedWorker& worker : fleet) claimed.insert(worker.lease().job());
    if (claimed.size() != fleet.size()) fail(Code::kInternal, "a job was claimed twice");
    if (!fleet.empty())
      fmt::print("{} workers claimed as many jobs at once, each once, in {:.1f} s\n", fleet.size(),
                 watch.seconds());

    std::vector<std::jthread> threads;
    for (int number = 0; number < flags_.fleet; ++number) {
      threads.emplace_back([&, number](const std::stop_token& stop) {
        sleep_for(1000ms * number / flags_.fleet, stop);
        for (int beat = number; sleep_for(1s, stop); ++beat) {
          fleet[number].report({});
          if (beat % 5 == 0) fleet[number].announce(false);
        }
      });
      threads.emplace_back([&, number](const std::stop_token& stop) {
        try {
          for (sleep_for(10'000ms * number / flags_.fleet, stop); true;)
            fleet[number].ask(false, stop);
        } catch (const Error& error) {
          if (error.code() != Code::kCancelled) throw;
        }
      });
    }
    if (!fleet.empty())
      std::this_thread::sleep_for(std::min(10s, std::chrono::seconds(flags_.seconds)));
    time_calls();
    for (std::jthread& thread : threads) thread.request_stop();
    threads.clear();
    for (const SimulatedWorker& worker : fleet) worker.finish();
  }

  void measure_costs() const {
    constexpr int kEventsAReport = 100;
    constexpr int kFiles = 8;
    SimulatedWorker worker = start_attempt(0);
    const auto repeat = [](int count, const std::function<void()>& call) {
      return [=] {
        for (int round = 0; round < count; ++round) call();
      };
    };
    std::int64_t step = 0;
    const auto report_steps = [&](int count) {
      std::vector<v1::Event> events(count);
      for (v1::Event& event : events) event.mutable_metrics()->set_step(++step);
      worker.report(events);
    };
    const auto save = [&] {
      v1::Event event;
      event.mutable_checkpoint()->set_step(++step);
      event.mutable_checkpoint()->set_interim(true);
      for (int number = 0; number < kFiles; ++number) {
        const fs::path file = folder_.path() / "small";
        File::for_writing(file).write(0, random_id());
        worker.transfers().upload(file, *event.mutable_checkpoint()->add_files() =
                                            describe_file(file, std::to_string(number)));
      }
      worker.report({event});
    };
    const int rounds = flags_.rounds;
    const int fewer = rounds / 20 + 1;
    print_cost("a heartbeat", rounds, repeat(rounds, [&] { worker.report({}); }));
    print_cost("a step's report", rounds, repeat(rounds, [&] { report_steps(1); }));
    print_cost("an event in bulk", fewer * kEventsAReport,
               repeat(fewer, [&] { report_steps(kEventsAReport); }));
    print_cost("a tiny checkpoint", fewer, repeat(fewer, save));
    worker.finish();
  }

  void time_calls() const {
    const client::Client client(admin_);
    SimulatedWorker worker(worker_, "timed", 0);
    std::map<std::string, std::vector<double>> times;
    const auto time = [&](const char* name, const std::function<void()>& call) {
      // Calls without a pause would take all that the fleet leaves of the machine.
      if (flags_.fleet > 0) std::this_thread::sleep_for(20ms);
      const Stopwatch watch;
      call();
      times[name].push_back(watch.seconds());
    };
    for (int round = 0; round < flags_.rounds; ++round) {
      time("submit", [&] { submit("timed"); });
      for (const bool with_device : {false, true}) {
        time("claim", [&] { worker.claim(with_device); });
        worker.finish();
      }
      time("list 100 jobs", [&] { client.jobs(100); });
    }
    for (const auto& [name, seconds] : times) print_times(name.c_str(), seconds, 20);
  }

  void stream_events() const {
    std::vector<SimulatedWorker> workers;
    workers.reserve(flags_.workers);
    for (int number = 0; number < flags_.workers; ++number) {
      workers.push_back(start_attempt(number));
    }
    const std::int64_t steps =
        std::int64_t{flags_.events_per_second} * flags_.seconds / flags_.workers;
    const double interval = static_cast<double>(flags_.workers) / flags_.events_per_second;
    constexpr double kTimeToConnect = 2;

    const Stopwatch clock;
    std::vector<std::vector<double>> delays(2 * workers.size());
    in_threads(3 * flags_.workers, [&](int index) {
      SimulatedWorker& worker = workers[index % flags_.workers];
      if (index >= 2 * flags_.workers) {
        std::this_thread::sleep_for(1s * (kTimeToConnect - clock.seconds()) +
                                    rpc::kPauseBetweenReports * (index % flags_.workers) /
                                        flags_.workers);
        worker.train(clock, kTimeToConnect, interval, steps);
        return worker.finish();
      }
      client::Client(admin_).watch(
          worker.lease().job(), true, [&](const v1::WatchJobResponse& news) {
            for (const v1::Event& event : news.events()) {
              if (event.has_metrics())
                delays[index].push_back(clock.seconds() - event.metrics().seconds());
            }
          });
    });

    std::vector<double> all;
    for (const std::vector<double>& seen : delays) {
      if (std::ssize(seen) != steps)
        fail(Code::kInternal, "a watcher saw {} of {} steps", seen.size(), steps);
      all.insert(all.end(), seen.begin(), seen.end());
    }
    fmt::print("{:.0f} events/s from {} workers reached {} watchers\n",
               steps * flags_.workers / (clock.seconds() - kTimeToConnect), flags_.workers,
               delays.size());
    print_times("step to watcher", all, 100);
  }

  // What the web page asks for, of all the jobs and of one with a long log.
  void time_page() const {
    constexpr int kStepsAReport = 1000;
    SimulatedWorker worker = start_attempt(0);
    std::vector<v1::Event> events(kStepsAReport);
    for (int step = 0; step < flags_.steps; worker.report(events)) {
      for (v1::Event& event : events) event.mutable_metrics()->set_step(++step);
    }
    worker.finish();
    const std::string id = client::short_name(worker.lease().job());
    const Stopwatch first_look;
    while (!fetch("charts?jobs=" + id).header("x-partial").empty()) continue;
    fmt::print("the curves of {} steps were first whole after {:.1f} s\n", flags_.steps,
               first_look.seconds());
    for (const auto& [name, path, body] : std::vector<std::array<std::string, 3>>{
             {"page: jobs", "ListJobs", R"({"page_size": 50, "kind": "TRAIN"})"},
             {"page: no match", "ListJobs", R"({"page_size": 50, "search": "absent"})"},
             {"page: curves", "charts?jobs=" + id, ""},
             {"page: log", "jobs/" + id + "/log", ""}}) {
      std::vector<double> seconds;
      for (int round = 0; round <= flags_.rounds / 20; ++round) {
        const Stopwatch watch;
        fetch(path, body);
        seconds.push_back(watch.seconds());
      }
      print_times(name.c_str(), seconds, 100);
    }
  }

  void move_checkpoint() const {
    const fs::path file = folder_.path() / "weights";
    std::vector<std::uint64_t> noise(1 << 17);
    std::mt19937_64 random(std::random_device{}());
    for (const File out = File::for_writing(file); out.size() < flags_.checkpoint_bytes;) {
      std::ranges::generate(noise, std::ref(random));
      out.append(bytes_of(std::span(noise)));
    }
    SimulatedWorker worker = start_attempt(0);
    v1::Event event;
    const v1::File& weights = *event.mutable_checkpoint()->add_files() =
        describe_file(file, "weights");

    const Stopwatch up;
    print_cost("a GiB of weights", static_cast<double>(weights.size_bytes()) / (1 << 30), [&] {
      worker.transfers().upload(file, weights);
      worker.report({event});
    });
    const double up_seconds = up.seconds();
    const Stopwatch down;
    client::Client(admin_).download(event.checkpoint().files(), folder_.path() / "downloaded");
    fmt::print("{} MiB up in {:.1f} s and down in {:.1f} s, both verified and synced\n",
               weights.size_bytes() >> 20, up_seconds, down.seconds());
    worker.finish();
  }

  void print_memory() const {
    for (const Process& server : servers_) {
      fmt::print("a server's peak memory: {} MiB   (target without a fleet: under 200 MiB)\n",
                 peak_resident_bytes(std::to_string(server.id())) >> 20);
    }
  }

 private:
  // Returns its address.
  std::string start_server(const std::string& folder, int port, const std::string& http,
                           const std::string& credentials) {
    std::string address = fmt::format("127.0.0.1:{}", port);
    servers_.emplace_back(
        sibling_program("hone-server"),
        std::vector<std::string>{"--data_dir",       folder_.path() / folder,
                                 "--listen",         address,
                                 "--metrics_listen", "none",
                                 "--http_listen",    http,
                                 "--log_level",      "warning",
                                 "--credentials",    credentials,
                                 "--database",       flags_.database,
                                 "--blob_store",     flags_.blob_store,
                                 "--signed_urls",    "always",
                                 "--lease_seconds",  flags_.fleet > 0 ? "60" : "600"});
    return address;
  }

  std::string http_address() const { return fmt::format("127.0.0.1:{}", flags_.http_port); }

  net::Response fetch(const std::string& path, const std::string& body = "") const {
    const net::Request request{
        .url = fmt::format("http{}://{}/api/{}", flags_.secure ? "s" : "", http_address(), path),
        .token = admin_.credentials.token,
        .method = body.empty() ? "" : "POST",
        .body = body};
    net::Response response = net::send(request, {});
    if (response.status != 200) fail(Code::kInternal, "{}: {}", path, response.body);
    return response;
  }

  v1::Job submit(const std::string& label) const {
    v1::SubmitJobRequest request;
    request.set_request_id(random_id());
    *request.mutable_job()->add_inputs() = rows_;
    v1::JobSpec& spec = *request.mutable_job()->mutable_spec();
    spec.set_model_name_or_path("owner/model");
    spec.set_train_file("rows");
    spec.add_worker_labels(label);
    return connection_->call(&v1::JobService::Stub::SubmitJob, request);
  }

  void prepare(SimulatedWorker& worker, const std::string& label) const {
    submit(label);
    worker.claim(false);
    worker.finish();
  }

  SimulatedWorker start_attempt(int number) const {
    SimulatedWorker worker(worker_, "training", number);
    prepare(worker, "training");
    worker.claim(true);
    return worker;
  }

  const Flags& flags_;
  TemporaryFolder folder_;
  std::deque<Process> servers_;
  client::Endpoint admin_;
  client::Endpoint worker_;
  std::optional<rpc::Connection> connection_;
  v1::File rows_;
};

}  // namespace
}  // namespace hone::bench

int main(int argc, char** argv) {
  hone::bench::Flags flags;
  CLI::App app("Measures hone-server. Its files go into the current folder, and are removed.",
               "server-bench");
  app.option_defaults()->always_capture_default();
  app.add_option("--jobs", flags.jobs, "Jobs to store first");
  app.add_option("--rounds", flags.rounds, "How often each call is timed");
  app.add_option("--workers", flags.workers, "Simulated workers; each job has two watchers");
  app.add_option("--events_per_second", flags.events_per_second, "From all of them together");
  app.add_option("--seconds", flags.seconds, "How long they train");
  app.add_option("--checkpoint_size", flags.checkpoint_bytes, "The file to send and fetch")
      ->transform(hone::as_bytes());
  app.add_option("--fleet", flags.fleet,
                 "Simulated workers that hold jobs while the calls are timed");
  app.add_option("--database", flags.database, "As for hone-server; the jobs stay in it");
  app.add_option("--blob_store", flags.blob_store, "The same. With both, there are two servers");
  app.add_option("--parts", flags.parts, "What to measure")
      ->delimiter(',')
      ->check(CLI::IsMember(std::vector(flags.parts)));
  app.add_option("--port", flags.port, "A free port for the server");
  app.add_option("--http_port", flags.http_port, "Another");
  app.add_option("--second_port", flags.second_port, "And one for a second server");
  app.add_option("--steps", flags.steps, "In the log that the page's calls read");
  app.add_flag("--secure", flags.secure, "With TLS and tokens");
  return hone::run_program(app, argc, argv, [&] {
    hone::rpc::set_up_grpc();
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
    spdlog::set_level(spdlog::level::warn);
    // Each simulated worker has connections of its own.
    hone::server::raise_file_limit();
    using hone::bench::Bench;
    const std::map<std::string, void (Bench::*)() const> parts = {
        {"calls", &Bench::time_calls_beside_fleet},
        {"events", &Bench::stream_events},
        {"page", &Bench::time_page},
        {"costs", &Bench::measure_costs},
        {"checkpoint", &Bench::move_checkpoint}};
    const Bench bench(flags);
    for (const std::string& name : flags.parts) std::invoke(parts.at(name), bench);
    bench.print_memory();
    return 0;
  });
}
