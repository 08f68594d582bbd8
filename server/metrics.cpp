#include "server/metrics.h"

#include <google/protobuf/util/time_util.h>

namespace hone::server {
namespace {

using prometheus::BuildCounter;
using prometheus::BuildGauge;
using prometheus::BuildHistogram;
using Families = std::vector<prometheus::MetricFamily>;

template <class Builder>
auto& family(Builder builder, prometheus::Registry& registry, const std::string& name,
             const std::string& help) {
  return builder.Name(name).Help(help).Register(registry);
}

prometheus::Counter& counter(prometheus::Registry& registry, const std::string& name,
                             const std::string& help) {
  return family(BuildCounter(), registry, name, help).Add({});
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
    : jobs_(family(BuildGauge(), registry_, "hone_jobs", "Jobs, by state.")),
      workers_(family(BuildGauge(), registry_, "hone_workers", "Connected workers.").Add({})),
      attempts_(
          counter(registry_, "hone_attempts_started_total", "Times that a job took a device.")),
      tokens_(counter(registry_, "hone_trained_tokens_total", "Tokens in the logged steps.")),
      checkpoints_(counter(registry_, "hone_checkpoints_total", "Checkpoints published.")),
      checkpoint_bytes_(counter(registry_, "hone_checkpoint_bytes_total", "Their size.")),
      queue_wait_(family(BuildHistogram(), registry_, "hone_queue_wait_seconds",
                         "From submission to the first attempt.")
                      .Add({}, std::vector<double>{1, 5, 30, 120, 600, 3600, 21600, 86400})) {}

void Metrics::observe(const v1::Job& job, const v1::Event& event) {
  if (event.state_change().state() == v1::Job::RUNNING) {
    attempts_.Increment();
    const auto waited = google::protobuf::util::TimeUtil::DurationToMilliseconds(job.start_time() -
                                                                                 job.create_time());
    if (job.attempt() == 1) queue_wait_.Observe(static_cast<double>(waited) / 1000);
  }
  tokens_.Increment(static_cast<double>(event.metrics().tokens()));
  if (event.has_checkpoint()) checkpoints_.Increment();
  for (const v1::File& file : event.checkpoint().files()) {
    checkpoint_bytes_.Increment(static_cast<double>(file.size_bytes()));
  }
}

void Metrics::refresh(JobQueue& queue) {
  auto counts = queue.count_by_state();
  for (int number = v1::Job::STATE_UNSPECIFIED + 1; number <= v1::Job::State_MAX; ++number) {
    const auto state = static_cast<v1::Job::State>(number);
    jobs_.Add({{"state", v1::Job::State_Name(state)}}).Set(static_cast<double>(counts[state]));
  }
  workers_.Set(static_cast<double>(queue.workers().size()));
}

std::shared_ptr<prometheus::Collectable> Metrics::collectable(JobQueue& queue) {
  return std::make_shared<OnScrape>([this, &queue] {
    refresh(queue);
    return registry_.Collect();
  });
}

}  // namespace hone::server
