// The files of a checkpoint. docs/formats.md describes them.
#pragma once

#include "hone/internal/checkpoint.pb.h"
#include "worker/optim/updater.h"
#include "worker/train/job_model.h"

namespace hone::train {

using internal::ResumeState;

// Saves and restores one job's training. Its arguments must outlive it.
class Checkpoints {
 public:
  Checkpoints(const Task& task, const JobModel& model, optim::Updater& updater);

  // The state before the first step.
  const ResumeState& initial_state() const { return initial_; }

  void write(const fs::path& folder, ResumeState state) const;
  // Restores the model, the updater and the best weights. Refuses a checkpoint of another job.
  ResumeState restore(const fs::path& folder) const;

  // Keeps the present weights as the best. Later checkpoints carry them, so that each is enough to
  // finish the job.
  void keep_as_best() const;
  void load_best() const { model_.load_trained(best_); }

 private:
  ResumeState read_state(const fs::path& folder) const;

  const v1::Job& job_;
  const JobModel& model_;
  optim::Updater& updater_;
  fs::path best_;
  ResumeState initial_;
};

}  // namespace hone::train
