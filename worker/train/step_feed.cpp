#include "worker/train/step_feed.h"

#include "common/spec/resolve.h"
#include "worker/ops/random.h"
#include "worker/train/checkpoint/checkpoint.h"

namespace hone::train {

StepFeed::StepFeed(const Task& task, Rollouts* rollouts)
    : task_(task),
      rollouts_(rollouts),
      rounds_(spec::rounds_of(task.job().spec())),
      tokens_(data::tokens_path(task.prepared_dir(), spec::kTrainKey)),
      sampler_(tokens_.examples(), task.job()),
      look_ahead_(tokens_.examples(), task.job()) {}

bool StepFeed::is_on_policy(std::int64_t step) const {
  const v1::JobSpec& spec = task_.job().spec();
  const std::uint64_t draw = ops::derive(ops::derive(ops::derive(0, spec.seed()), "lmbda"), step);
  return rollouts_ && std::ldexp(static_cast<double>(draw >> 11), -53) < spec.lmbda();
}

Examples StepFeed::look_ahead(std::int64_t step) {
  return rollouts_ || step > task_.job().summary().total_steps() ? Examples()
                                                                 : look_ahead_.examples_of(step);
}

StepFeed::Step StepFeed::examples_of(std::int64_t step) {
  if (!is_on_policy(step)) return {sampler_.examples_of(step)};
  const std::int64_t turn = (step - 1) % rounds_.steps();
  if (turn == 0) written_ = rollouts_->write(spec::kTrainKey, sampler_.examples_of(step), step - 1);
  if (rounds_.steps() == 1) return {written_.examples, &written_};

  // Checkpoints carry the file for as long as it is there.
  const fs::path file = fs::path(task_.scratch_dir()) / kRolloutsFile;
  if (turn == 0) {
    data::TokenWriter writer(file);
    for (const data::Example& answer : written_.examples)
      writer.add(answer.place, written_.rows[answer.index]);
    writer.finish();
  } else if (!kept_) {
    const fs::path saved = fs::path(task_.inputs().at(spec::kResumeKey)) / kRolloutsFile;
    if (!fs::exists(saved))
      refuse("the checkpoint lacks {}, with the answers that step {} learns from", kRolloutsFile,
             step);
    fs::copy_file(saved, file);
  }
  if (turn == 0 || !kept_) kept_.emplace(file);
  if (turn + 1 == rounds_.steps()) fs::remove(file);
  const std::size_t count = kept_->examples().size() / rounds_.slices;
  return {kept_->examples().subspan(turn % rounds_.slices * count, count),
          turn == 0 ? &written_ : nullptr};
}

}  // namespace hone::train
