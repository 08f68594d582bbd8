#pragma once

#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "common/base/json.h"
#include "common/base/stopwatch.h"
#include "hone/v1/job_service.pb.h"

namespace hone::client {

// Sends a job's settings and figures to the server that MLFLOW_TRACKING_URI names, if the job
// reports to MLflow. A job has one run there, however often it is followed. What goes wrong with
// that server is a warning, and is tried again.
class MlflowRun {
 public:
  explicit MlflowRun(std::stop_token stop) : stop_(std::move(stop)) {}

  void add(const v1::WatchJobResponse& news);

 private:
  Json call(const std::string& method, const Json& body = nullptr) const;
  std::string find_experiment() const;
  void open(const v1::Job& job);
  void send(const v1::Job& job);

  std::stop_token stop_;
  std::string run_;
  // Of the last event that the run has.
  std::int64_t sequence_ = 0;
  std::vector<v1::Event> unsent_;
  std::optional<Stopwatch> since_failure_;
};

}  // namespace hone::client
