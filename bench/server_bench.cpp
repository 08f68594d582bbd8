// Loads a real hone-server over loopback, and prints its figures beside their targets. The server,
// the simulated workers and the watchers share the machine. docs/performance.md has the method.
#include <atomic>
#include <random>
#include <thread>

#include "client/client.h"
#include "common/base/hash.h"
#include "common/base/machine.h"
#include "common/base/process.h"
#include "common/base/program.h"
#include "common/base/stopwatch.h"
#include "common/net/http.h"
#include "hone/v1/worker_service.grpc.pb.h"

namespace hone::bench {
namespace {

using namespace std::chrono_literals;
using Workers = v1::WorkerService::Stub;

struct Flags {
  int jobs = 100'000;
  int rounds = 2000;
  int workers = 100;
  int events_per_second = 10'000;
  int seconds = 20;
  std::int64_t checkpoint_bytes = std::int64_t{2} << 30;
  int steps = 1'000'000;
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

class SimulatedWorker {
 public:
  SimulatedWorker(const client::Endpoint& endpoint, int number)
      : connection_(endpoint.address, endpoint.credentials, 10s),
        stub_(v1::WorkerService::NewStub(connection_.channel())) {
    identity_.set_name(fmt::format("workers/simulated-{}", number));
    identity_.add_devices()->set_id("cpu");
  }

  void claim(bool with_device) {
    v1::ClaimJobRequest request;
    *request.mutable_worker() = identity_;
    if (with_device) *request.mutable_device() = identity_.devices(0);
    request.set_request_id(random_id());
    claim_ = connection_.call(*stub_, &Workers::ClaimJob, request);
    if (!claim_.has_job()) fail(Code::kInternal, "a claim got no job");
    sent_ = 0;
  }

  // Its inputs serve as what it has made.
  void finish() const {
    v1::FinishLeaseRequest request;
    *request.mutable_lease() = claim_.lease();
    *request.mutable_files() = claim_.job().inputs();
    connection_.call(*stub_, &Workers::FinishLease, request);
  }

  void report(const std::vector<v1::Event>& events) {
    v1::ReportProgressRequest request;
    *request.mutable_lease() = claim_.lease();
    request.set_first_index(std::exchange(sent_, sent_ + std::ssize(events)));
    request.set_step(sent_);
    request.mutable_events()->Add(events.begin(), events.end());
    connection_.call(*stub_, &Workers::ReportProgress, request);
  }

  // Takes a step at every `interval` from `start` on, and reports as hone-worker does. Each event's
  // `seconds` is when its step ended, on `clock`.
  void train(const Stopwatch& clock, double start, double interval, std::int64_t steps) {
    while (sent_ < steps) {
      std::vector<v1::Event> events;
      for (std::int64_t step = sent_ + 1;
           step <= steps && start + step * interval <= clock.seconds(); ++step) {
        v1::Event::Metrics& metrics = *events.emplace_back().mutable_metrics();
        metrics.set_step(step);
        metrics.set_seconds(start + step * interval);
        metrics.set_loss(1.0 / step);
        metrics.set_grad_norm(1.5);
        metrics.set_learning_rate(1e-4);
      }
      if (!events.empty()) report(events);
      std::this_thread::sleep_for(rpc::kPauseBetweenReports);
    }
  }

  const v1::Lease& lease() const { return claim_.lease(); }
  rpc::Transfers transfers() const { return rpc::Transfers(connection_, lease().id()); }

 private:
  rpc::Connection connection_;
  std::unique_ptr<Workers> stub_;
  v1::Worker identity_;
  v1::ClaimJobResponse claim_;
  std::int64_t sent_ = 0;
};

class Bench {
 public:
  explicit Bench(const Flags& flags) : flags_(flags), folder_(fs::current_path()) {
    const fs::path program = sibling_program("hone-server");
    const fs::path secrets = folder_.path() / "secrets";
    if (flags.secure) Process(program, {"init", "--output_dir", secrets}).wait();
    const auto credentials = [&](const char* name) {
      return flags.secure ? (secrets / name).string() : "";
    };
    const std::string address = fmt::format("127.0.0.1:{}", flags.port);
    if (flags.secure) ::setenv("SSL_CERT_FILE", (secrets / "admin" / "ca.crt").c_str(), 1);
    admin_ = {address, rpc::Credentials::read(credentials("admin"))};
    worker_ = {address, rpc::Credentials::read(credentials("worker"))};
    server_.emplace(
        program, std::vector<std::string>{"--data_dir", folder_.path() / "data", "--listen",
                                          address, "--metrics_listen", "none", "--http_listen",
                                          http_address(), "--lease_seconds", "600", "--log_level",
                                          "warning", "--credentials", credentials("server")});

    const rpc::Connection connection(address, admin_.credentials, 10s);
    connection_.emplace(connection);
    jobs_ = v1::JobService::NewStub(connection.channel());
    write_file(folder_.path() / "rows", "{}");
    rows_ = describe_file(folder_.path() / "rows", "train_file/rows");
    rpc::Transfers(connection).upload(folder_.path() / "rows", rows_);
  }

  // Half have ended. The others wait at a high priority for workers that are not there, so every
  // claim must get past them.
  void store_jobs() const {
    const Stopwatch watch;
    std::atomic<int> next = 0;
    in_threads(32, [&](int) {
      const client::Client client(admin_);
      for (int index = 0; (index = next++) < flags_.jobs;) {
        const v1::Job job = submit(fmt::format("absent-{}", index % 20));
        if (index % 2 == 0) client.cancel(job.name());
      }
    });
    fmt::print("stored {} jobs in {:.0f} s\n", flags_.jobs, watch.seconds());
  }

  void time_calls() const {
    const client::Client client(admin_);
    SimulatedWorker worker(worker_, 0);
    std::map<std::string, std::vector<double>> times;
    const auto time = [&](const char* name, const std::function<void()>& call) {
      const Stopwatch watch;
      call();
      times[name].push_back(watch.seconds());
    };
    for (int round = 0; round < flags_.rounds; ++round) {
      time("submit", [&] { submit(""); });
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
        std::this_thread::sleep_for(rpc::kPauseBetweenReports * (index % flags_.workers) /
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
    worker.transfers().upload(file, weights);
    worker.report({event});
    const double up_seconds = up.seconds();
    const Stopwatch down;
    client::Client(admin_).download(event.checkpoint().files(), folder_.path() / "downloaded");
    fmt::print("{} MiB up in {:.1f} s and down in {:.1f} s, both verified and synced\n",
               weights.size_bytes() >> 20, up_seconds, down.seconds());
    fmt::print("the server's peak memory over all of this: {} MiB   (target: under 200 MiB)\n",
               peak_resident_bytes(std::to_string(server_->id())) >> 20);
  }

 private:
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
    if (!label.empty()) spec.add_worker_labels(label);
    spec.set_priority(label.empty() ? 0 : 1);
    return connection_->call(*jobs_, &v1::JobService::Stub::SubmitJob, request);
  }

  SimulatedWorker start_attempt(int number) const {
    SimulatedWorker worker(worker_, number);
    submit("");
    worker.claim(false);
    worker.finish();
    worker.claim(true);
    return worker;
  }

  const Flags& flags_;
  TemporaryFolder folder_;
  std::optional<Process> server_;
  client::Endpoint admin_;
  client::Endpoint worker_;
  std::optional<rpc::Connection> connection_;
  std::unique_ptr<v1::JobService::Stub> jobs_;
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
  app.add_option("--port", flags.port, "A free port for the server");
  app.add_option("--http_port", flags.http_port, "Another");
  app.add_option("--steps", flags.steps, "In the log that the page's calls read");
  app.add_flag("--secure", flags.secure, "With TLS and tokens");
  return hone::run_program(app, argc, argv, [&] {
    hone::rpc::set_up_grpc();
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
    const hone::bench::Bench bench(flags);
    bench.store_jobs();
    bench.time_calls();
    bench.stream_events();
    bench.time_page();
    bench.move_checkpoint();
    return 0;
  });
}
