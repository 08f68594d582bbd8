#pragma once

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <map>
#include <memory>
#include <mutex>

#include "common/base/error.h"
#include "common/base/stopwatch.h"
#include "server/service/server_state.h"

namespace hone::server {

// What /metrics shows. Every series is there from the start, except those of a running job or a
// connected worker, which go with it. No label holds a user's text. Safe to share between threads.
class Metrics {
 public:
  Metrics();

  // Before the first call is served.
  void declare_call(const std::string& method);
  void declare_route(const std::string& route);
  // `code` is that of its error.
  void observe_call(const std::string& method, std::optional<Code> code, double seconds);
  void observe_request(const std::string& route, int status, double seconds);
  void observe(const JobNews& news);

  // Reads the server's state at each scrape. Both this and that state must outlive its use.
  std::shared_ptr<prometheus::Collectable> collectable(ServerState& server);

 private:
  struct Attempt {
    // Unset once it has finished a step, or if it began before this server did.
    std::optional<Stopwatch> waiting_for_step;
    std::optional<v1::Event::Metrics> latest;
    std::optional<double> eval_loss;
  };

  void observe_states(const JobNews& news);
  void observe_work(const v1::Event& event, Attempt& attempt);
  void show_running_jobs(ServerState& server, prometheus::Registry& registry);

  prometheus::Registry registry_;
  prometheus::Counter& attempts_started_;
  prometheus::Family<prometheus::Counter>& attempts_ended_;
  prometheus::Counter& tokens_;
  prometheus::Counter& checkpoints_;
  prometheus::Counter& checkpoint_bytes_;
  prometheus::Histogram& queue_wait_;
  prometheus::Histogram& first_step_;
  prometheus::Histogram& step_;
  prometheus::Histogram& checkpoint_save_;
  prometheus::Histogram& checkpoint_stall_;
  prometheus::Family<prometheus::Histogram>& call_times_;
  prometheus::Family<prometheus::Counter>& call_errors_;
  prometheus::Family<prometheus::Histogram>& request_times_;
  prometheus::Family<prometheus::Counter>& request_errors_;
  std::map<std::string, prometheus::Histogram*> call_time_by_method_;
  std::map<std::string, prometheus::Histogram*> request_time_by_route_;

  std::mutex mutex_;
  std::map<JobId, Attempt> attempts_;
};

}  // namespace hone::server
