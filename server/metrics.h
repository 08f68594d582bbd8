#pragma once

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <memory>

#include "server/job_queue.h"

namespace hone::server {

// What /metrics shows. The set of series is fixed, however many jobs there have been. Safe to share
// between threads.
class Metrics {
 public:
  Metrics();

  void observe(const v1::Job& job, const v1::Event& event);
  // Reads the queue's gauges at each scrape. Both this and the queue must outlive its use.
  std::shared_ptr<prometheus::Collectable> collectable(JobQueue& queue);

 private:
  void refresh(JobQueue& queue);

  prometheus::Registry registry_;
  prometheus::Family<prometheus::Gauge>& jobs_;
  prometheus::Gauge& workers_;
  prometheus::Counter& attempts_;
  prometheus::Counter& tokens_;
  prometheus::Counter& checkpoints_;
  prometheus::Counter& checkpoint_bytes_;
  prometheus::Histogram& queue_wait_;
};

}  // namespace hone::server
