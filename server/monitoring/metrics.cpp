#include "server/monitoring/metrics.h"

#include <absl/strings/ascii.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include "server/monitoring/gauges.h"

namespace hone::server {
namespace {

using prometheus::Registry;
using v1::Interruption;
using Families = std::vector<prometheus::MetricFamily>;

const std::vector<double>& work_buckets() {
  static const std::vector<double> kSeconds = {0.01, 0.03, 0.1, 0.3,  1,    3,     10,
                                               30,   100,  300, 1000, 3600, 21600, 86400};
  return kSeconds;
}

std::vector<double> call_buckets() { return {0.001, 0.005, 0.02, 0.1, 0.5, 2, 10, 60, 600}; }

const std::map<Code, std::string>& error_names() {
  static const std::map<Code, std::string> kNames = {
      {Code::kCancelled, "CANCELLED"},
      {Code::kInvalidArgument, "INVALID_ARGUMENT"},
      {Code::kNotFound, "NOT_FOUND"},
      {Code::kAlreadyExists, "ALREADY_EXISTS"},
      {Code::kPermissionDenied, "PERMISSION_DENIED"},
      {Code::kResourceExhausted, "RESOURCE_EXHAUSTED"},
      {Code::kFailedPrecondition, "FAILED_PRECONDITION"},
      {Code::kAborted, "ABORTED"},
      {Code::kInternal, "INTERNAL"},
      {Code::kUnavailable, "UNAVAILABLE"},
      {Code::kDataLoss, "DATA_LOSS"},
      {Code::kUnauthenticated, "UNAUTHENTICATED"}};
  return kNames;
}

// An attempt that was not interrupted has succeeded.
std::string outcome_name(int cause) {
  if (cause == Interruption::CAUSE_UNSPECIFIED) return "succeeded";
  return absl::AsciiStrToLower(Interruption::Cause_Name(static_cast<Interruption::Cause>(cause)));
}

auto& counters(Registry& registry, const std::string& name, const std::string& help) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
}

auto& histograms(Registry& registry, const std::string& name, const std::string& help) {
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry);
}

prometheus::Histogram& durations(Registry& registry, const std::string& name,
                                 const std::string& help) {
  return histograms(registry, name, help).Add({}, work_buckets());
}

class OnScrape final : public prometheus::Collectable {
 public:
  explicit OnScrape(std::function<Families()> collect) : collect_(std::move(collect)) {}
  Families Collect() const override { return collect_(); }

 private:
  std::function<Families()> collect_;
};

}  // namespace

Metrics::Metrics()
    : attempts_started_(
          counters(registry_, "hone_attempts_started_total", "Times that a job took a device.")
              .Add({})),
      attempts_ended_(
          counters(registry_, "hone_attempts_total", "Attempts that have ended, by outcome.")),
      tokens_(
          counters(registry_, "hone_trained_tokens_total", "Tokens in the logged steps.").Add({})),
      checkpoints_(counters(registry_, "hone_checkpoints_total", "Checkpoints published.").Add({})),
      checkpoint_bytes_(
          counters(registry_, "hone_checkpoint_bytes_total", "The size of those checkpoints.")
              .Add({})),
      queue_wait_(
          durations(registry_, "hone_queue_wait_seconds", "From submission to the first attempt.")),
      first_step_(durations(registry_, "hone_time_to_first_step_seconds",
                            "From the start of an attempt to the end of its first step.")),
      step_(durations(registry_, "hone_step_duration_seconds",
                      "The time of a step, as the mean of those that were logged together.")),
      checkpoint_save_(durations(registry_, "hone_checkpoint_save_seconds",
                                 "From a step's end until its checkpoint was on the server.")),
      checkpoint_stall_(durations(registry_, "hone_checkpoint_stall_seconds",
                                  "The time that training stood still for a checkpoint.")),
      call_times_(histograms(registry_, "hone_rpc_duration_seconds",
                             "The time of a call; for streams and ClaimJob, mostly waiting.")),
      call_errors_(
          counters(registry_, "hone_rpc_errors_total", "Calls that failed, by gRPC's code.")),
      request_times_(histograms(registry_, "hone_http_request_duration_seconds",
                                "The time of an HTTP request, up to the end of its response.")),
      request_errors_(counters(registry_, "hone_http_errors_total",
                               "HTTP requests that failed, by the class of their status.")) {
  for (int cause = Interruption::Cause_MIN; cause <= Interruption::Cause_MAX; ++cause) {
    attempts_ended_.Add({{"outcome", outcome_name(cause)}});
  }
}

void Metrics::declare_call(const std::string& method) {
  call_time_by_method_[method] = &call_times_.Add({{"method", method}}, call_buckets());
  for (const auto& [code, name] : error_names())
    call_errors_.Add({{"method", method}, {"code", name}});
}

void Metrics::observe_call(const std::string& method, std::optional<Code> code, double seconds) {
  call_time_by_method_.at(method)->Observe(seconds);
  const auto name = code ? error_names().find(*code) : error_names().end();
  if (name != error_names().end())
    call_errors_.Add({{"method", method}, {"code", name->second}}).Increment();
}

void Metrics::declare_route(const std::string& route) {
  request_time_by_route_[route] = &request_times_.Add({{"route", route}}, call_buckets());
  for (const char* status : {"4xx", "5xx"})
    request_errors_.Add({{"route", route}, {"status", status}});
}

void Metrics::observe_request(const std::string& route, int status, double seconds) {
  request_time_by_route_.at(route)->Observe(seconds);
  if (status >= 400)
    request_errors_.Add({{"route", route}, {"status", status < 500 ? "4xx" : "5xx"}}).Increment();
}

void Metrics::observe(const JobNews& news) {
  const std::lock_guard lock(mutex_);
  observe_states(news);
  if (news.job.state() != v1::Job::RUNNING) return;
  Attempt& attempt = attempts_[job_id(news.job.name())];
  if (attempt.waiting_for_step && news.job.step() > news.previous_step) {
    first_step_.Observe(std::exchange(attempt.waiting_for_step, std::nullopt)->seconds());
  }
  for (const v1::Event& event : news.events) observe_work(event, attempt);
}

void Metrics::observe_states(const JobNews& news) {
  const v1::Job& job = news.job;
  for (const v1::Event& event : news.events) {
    if (!event.has_state_change()) continue;
    if (news.previous_state == v1::Job::RUNNING) {
      attempts_ended_.Add({{"outcome", outcome_name(event.state_change().cause())}}).Increment();
      attempts_.erase(job_id(job.name()));
    } else if (job.state() == v1::Job::RUNNING) {
      attempts_started_.Increment();
      attempts_[job_id(job.name())] = {.waiting_for_step = Stopwatch()};
      if (job.attempt() > 1) continue;
      queue_wait_.Observe(seconds_of(job.start_time()) - seconds_of(job.create_time()));
    }
  }
}

void Metrics::observe_work(const v1::Event& event, Attempt& attempt) {
  if (const auto& metrics = event.metrics(); event.has_metrics()) {
    attempt.latest = metrics;
    tokens_.Increment(metrics.tokens());
    if (metrics.steps() <= 0) return;
    std::vector<double> counts(work_buckets().size() + 1);
    const auto bucket =
        std::ranges::lower_bound(work_buckets(), metrics.seconds() / metrics.steps());
    counts[bucket - work_buckets().begin()] = metrics.steps();
    step_.ObserveMultiple(counts, metrics.seconds());
  } else if (const auto& measured = event.evaluation().metrics(); measured.contains("eval_loss")) {
    attempt.eval_loss = measured.at("eval_loss");
  } else if (event.has_checkpoint()) {
    checkpoints_.Increment();
    checkpoint_bytes_.Increment(total_bytes(event.checkpoint().files()));
    checkpoint_save_.Observe(event.checkpoint().save_seconds());
    checkpoint_stall_.Observe(event.checkpoint().stall_seconds());
  }
}

void Metrics::show_running_jobs(ServerState& server, Registry& registry) {
  const std::map<JobId, Holding> holdings = server.fleet.holdings();
  const std::lock_guard lock(mutex_);
  // Another server has seen them end.
  std::erase_if(attempts_, [&](const auto& entry) {
    return server.store.is_shared() && !holdings.contains(entry.first);
  });
  for (const auto& [id, holding] : holdings) {
    if (holding.is_preparation()) continue;
    const auto show = [&, label = std::to_string(id)](const char* name, const char* help,
                                                      double value) {
      show_gauge(registry, name, help, {{"job_id", label}}, value);
    };
    show("hone_job_step", "A running job's last finished step.", holding.step);
    show("hone_job_progress_ratio", "The share of its steps that are done.",
         static_cast<double>(holding.step) / std::max<std::int64_t>(holding.total_steps, 1));
    show("hone_job_standstill_seconds", "How long it has made no progress.",
         holding.standstill.count());
    const auto attempt = attempts_.find(id);
    if (attempt == attempts_.end() || !holding.reports_here) continue;
    if (const auto& loss = attempt->second.eval_loss)
      show("hone_job_eval_loss", "Its last evaluation's loss.", *loss);
    if (const auto& latest = attempt->second.latest) {
      show("hone_job_loss", "Its last logged loss.", latest->loss());
      show("hone_job_learning_rate", "Its last logged rate.", latest->learning_rate());
      show("hone_job_grad_norm", "Its last logged gradient norm, before clipping.",
           latest->grad_norm());
      show("hone_job_tokens_per_second", "Its last logged speed.", latest->tokens_per_second());
      show("hone_job_flops_per_second", "Its last logged arithmetic speed.",
           latest->flops_per_second());
      if (latest->has_peak_flops_share())
        show("hone_job_peak_flops_ratio", "That as a share of its card's peak.",
             latest->peak_flops_share());
      show("hone_job_peak_memory_bytes", "The most that it has held on its device.",
           latest->peak_memory_bytes());
    }
  }
}

std::shared_ptr<prometheus::Collectable> Metrics::collectable(ServerState& server) {
  return std::make_shared<OnScrape>([this, &server] {
    Registry present;
    show_server(server, present);
    try {
      if (!server.is_unanswered()) {
        server.share();
        show_stored(server, present);
      }
    } catch (const Error& error) {
      spdlog::debug("a scrape lacks the database's figures: {}", error.what());
    }
    show_workers(server, present);
    show_running_jobs(server, present);
    Families families = present.Collect();
    for (auto& family : registry_.Collect()) families.push_back(std::move(family));
    return families;
  });
}

}  // namespace hone::server
