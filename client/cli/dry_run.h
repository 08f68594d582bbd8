#pragma once

#include <stop_token>

#include "client/client.h"
#include "common/tasks/task.h"
#include "data/prepare/report.h"

namespace hone::cli {

// A job's preparation on this machine, in a child process as on a worker, but without a server or
// the Hub's weights. It prints its warnings.
class DryRun {
 public:
  // Refuses a job whose keys are wrong, or whose files cannot be found.
  DryRun(v1::Job job, const std::stop_token& stop);

  // The job is resolved, and has its summary once it is prepared.
  const Task& task() const { return task_; }
  // Whether its models and its data set were found.
  bool is_located() const { return !task_.has_access(); }
  // Empty if no rows were read.
  const data::DataReport& report() const { return report_; }

  // Fills in the report even if it then refuses the job.
  void prepare();

 private:
  std::stop_token stop_;
  std::vector<client::LocalInput> inputs_;
  TemporaryFolder prepared_;
  Task task_;
  data::DataReport report_;
};

}  // namespace hone::cli
