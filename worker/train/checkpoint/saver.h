#pragma once

#include <future>

#include "common/base/stopwatch.h"
#include "worker/train/checkpoint/checkpoint.h"
#include "worker/train/report/history.h"

namespace hone::train {

// Gets checkpoints to the server while training goes on, one at a time. Its arguments must outlive
// it, and its end waits for the one in flight.
class Saver {
 public:
  Saver(const Task& task, const parallel::Ranks& ranks, const Checkpoints& checkpoints,
        const History& history, Reporter& reporter)
      : task_(task),
        ranks_(ranks),
        checkpoints_(checkpoints),
        history_(history),
        reporter_(reporter) {}

  // Whether `save_minutes` have passed without a checkpoint to resume from, and none is in flight.
  // Throws the error of one that has failed. Only the first rank keeps the time.
  bool is_due_by_time();

  // `scheduled` is whether `save_strategy` asks for it, and `must_resume` whether anything else
  // does. It first waits for the one before. All ranks call these two together.
  void save(const ResumeState& state, double flops, bool scheduled, bool must_resume);
  // Returns once the last one is on the server, or throws its error.
  void wait();

 private:
  const Task& task_;
  const parallel::Ranks& ranks_;
  const Checkpoints& checkpoints_;
  const History& history_;
  Reporter& reporter_;
  Stopwatch since_resumable_;
  std::future<void> in_flight_;
};

}  // namespace hone::train
