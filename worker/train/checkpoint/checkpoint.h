// What a checkpoint holds. docs/formats.md describes its files.
#pragma once

#include <functional>

#include "common/formats/checkpoint_folder.h"
#include "worker/engine/loaded_model.h"
#include "worker/optim/updater.h"

namespace hone::train {

// Files in the scratch folder that checkpoints carry, and that are therefore never overwritten: the
// reference's scores, and the answers that later steps still learn from.
inline constexpr const char* kReferenceFile = "reference_scores.bin";
inline constexpr const char* kRolloutsFile = "rollouts.tokens";

// Saves and restores one job's training, on all ranks together. Its arguments must outlive it.
class Checkpoints {
 public:
  // The rest of a checkpoint's writing.
  struct Remainder {
    std::function<void()> write;
    // If false, it reads the live tensors, and must run before the next step.
    bool has_own_copy;
  };

  Checkpoints(const Task& task, const LoadedModel& model, optim::Updater& updater);

  // The state before the first step.
  const ResumeState& initial_state() const { return initial_; }

  // Takes what is needed of the present step: a copy in host memory, if the task has room for one.
  Remainder begin(const fs::path& folder, ResumeState state, bool model_only) const;
  // Restores the model, the updater and the best weights. Refuses a checkpoint of another job.
  ResumeState restore(const fs::path& folder, Reporter& reporter) const;

  // Keeps the present weights as the best. Later checkpoints carry them, so that each is enough to
  // finish the job.
  void keep_as_best() const;
  void load_best() const;

 private:
  const Task& task_;
  const LoadedModel& model_;
  optim::Updater& updater_;
  // This rank's files of the best weights; and among several ranks, its own shards of them.
  fs::path best_;
  fs::path own_best_;
  ResumeState initial_;
};

}  // namespace hone::train
