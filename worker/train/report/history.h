#pragma once

#include <map>
#include <string>

#include "common/base/json.h"
#include "common/tasks/task.h"
#include "hone/internal/checkpoint.pb.h"
#include "worker/objectives/objective.h"

namespace hone::train {

// Keeps a job's figures in Trainer's form, and sends each to the job's log as it is added. Its
// arguments must outlive it.
class History {
 public:
  History(const v1::Job& job, Reporter& reporter) : job_(job), reporter_(reporter) {}

  double epoch_at(std::int64_t step) const;
  // Trainer's `log_history`.
  const Json& entries() const { return entries_; }

  void add_metrics(v1::Event::Metrics metrics);
  void add_evaluation(std::int64_t step, const Metrics& metrics);
  // For the measurements after training, which Trainer's scripts keep out of the history too.
  void announce_result(std::int64_t step, const Metrics& metrics) const;
  // Adds the closing entry, and returns the content of train_results.json.
  Json add_summary(const internal::ResumeState& state, double seconds, double flops,
                   const Json& more);

  // trainer_state.json
  void write(const fs::path& folder, const internal::ResumeState& state, double flops) const;
  void restore(const fs::path& folder);

 private:
  void announce(std::int64_t step, const Metrics& metrics, bool of_result) const;

  const v1::Job& job_;
  Reporter& reporter_;
  Json entries_ = Json::array();
};

}  // namespace hone::train
