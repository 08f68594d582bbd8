#include "worker/train/checkpoint/saver.h"

namespace hone::train {

using namespace std::chrono_literals;

bool Saver::is_due_by_time() {
  if (in_flight_.valid() && in_flight_.wait_for(0s) == std::future_status::timeout) return false;
  if (in_flight_.valid()) in_flight_.get();
  const double minutes = task_.job().spec().save_minutes();
  return ranks_.rank() == 0 && minutes > 0 && since_resumable_.seconds() >= 60 * minutes;
}

void Saver::save(const ResumeState& state, double flops, bool scheduled, bool must_resume) {
  const Stopwatch watch;
  wait();
  v1::Checkpoint checkpoint;
  checkpoint.set_step(state.step());
  checkpoint.set_best_step(state.best().step());
  checkpoint.set_interim(!scheduled);
  checkpoint.set_model_only(task_.job().spec().save_only_model() && !must_resume);

  const fs::path folder =
      fs::path(task_.scratch_dir()) / fmt::format("checkpoint-{}", state.step());
  Checkpoints::Remainder rest = checkpoints_.begin(folder, state, checkpoint.model_only());
  if (!rest.has_own_copy) std::exchange(rest.write, [] {})();
  if (!checkpoint.model_only()) since_resumable_ = {};

  checkpoint.set_stall_seconds(watch.seconds());
  auto finish = [=, this, write = std::move(rest.write), history = history_]() mutable {
    // The copy is let go before the upload; pinned memory then waits for the next save.
    std::exchange(write, nullptr)();
    parallel::hand_in_shares(ranks_.background, folder, reporter_);
    if (ranks_.rank() > 0) return;
    history.write(folder, state, flops);
    checkpoint.set_save_seconds(watch.seconds());
    reporter_.checkpoint(folder, checkpoint);
  };
  in_flight_ = std::async(std::launch::async, std::move(finish));
}

// The server lets go of all other uploads when it takes a checkpoint, so no rank may begin its next
// before the first rank is through.
void Saver::wait() {
  if (in_flight_.valid()) in_flight_.get();
  ranks_.host.barrier();
}

}  // namespace hone::train
