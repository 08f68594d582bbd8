#include "data/prepare/steps.h"

#include <absl/strings/numbers.h>

#include <cmath>

#include "common/base/text.h"
#include "common/formats/checkpoint_folder.h"
#include "common/spec/resolve.h"

namespace hone::data {
namespace {

// The trainer keeps a table with the rate of every step.
constexpr std::int64_t kMostSteps = 10'000'000;
constexpr std::int64_t kMostAnswers = 1 << 20;

std::int64_t pinned_count(const ResumeState& state, const char* name) {
  const auto found = state.pinned().find(name);
  std::int64_t count = 0;
  if (found == state.pinned().end() || !absl::SimpleAtoi(found->second, &count) || count < 1 ||
      count > INT32_MAX)
    refuse("the checkpoint does not record its {}", name);
  return count;
}

}  // namespace

void plan_steps(const Task& task, std::int64_t examples, Reporter& reporter, v1::Summary& summary) {
  const v1::JobSpec& spec = task.job().spec();
  const std::int64_t batch = spec.per_device_train_batch_size() * spec.num_processes();
  std::int64_t per_step = 0;
  if (__builtin_mul_overflow(batch, spec.gradient_accumulation_steps(), &per_step))
    refuse("a step cannot have so many examples");
  std::int64_t per_epoch = spec.dataloader_drop_last() ? examples - examples % batch : examples;

  const auto folder = find_input(task, spec::kResumeKey);
  const ResumeState saved = folder ? read_resume_state(*folder) : ResumeState();
  const int ranks = saved.arithmetic().replicas() + 1;
  const bool had_kept_another = saved.asked_examples_per_step() == per_step &&
                                pinned_count(saved, kExamplesAStep) != per_step;
  if (folder && (ranks != spec.num_processes() || had_kept_another)) {
    const std::int64_t asked = std::exchange(per_step, pinned_count(saved, kExamplesAStep));
    per_epoch = std::min(examples, pinned_count(saved, kExamplesAnEpoch));
    if (asked != per_step) {
      reporter.warn("the checkpoint is of {}; on {} the job keeps its {} a step, in place of {}",
                    counted(ranks, "rank"), spec.num_processes(), counted(per_step, "example"),
                    asked);
    }
  }
  if (spec::method_of(spec) == spec::Method::kKto && per_step == 1 &&
      spec::loss_terms(spec).front().first == "kto")
    refuse(
        "KTO sets each row against another of its step, so a step needs at least 2; raise the "
        "batch size");
  const spec::Rounds rounds = spec::rounds_of(spec);
  if (spec::reads_prompts(spec) && (per_step > kMostAnswers / rounds.slices ||
                                    per_step * rounds.slices % rounds.answers_per_prompt != 0))
    refuse("at most {} answers can be written at a time, and num_generations must divide them",
           kMostAnswers);
  const std::int64_t per_round = rounds.prompts(per_step);
  if (spec::reads_prompts(spec)) {
    // As in TRL, the prompts that do not fill a round are left out of that epoch.
    per_epoch = examples - examples % per_round;
    if (per_epoch == 0)
      refuse("a batch of answers takes {} prompts, and there are only {}; lower the batch size",
             per_round, examples);
  }
  if (per_epoch == 0)
    refuse("dataloader_drop_last leaves nothing: there are fewer than {} examples", batch);

  const std::int64_t steps = ((per_epoch - 1) / per_round + 1) * rounds.steps();
  const double by_epochs = std::ceil(spec.num_train_epochs() * static_cast<double>(steps));
  summary.set_train_examples(per_epoch);
  summary.set_examples_per_step(per_step);
  summary.set_steps_per_epoch(steps);
  summary.set_total_steps(spec.max_steps() > 0
                              ? spec.max_steps()
                              : static_cast<std::int64_t>(std::min(by_epochs, 1e18)));
  if (summary.total_steps() > kMostSteps)
    refuse("a job can have {} steps; lower max_steps or num_train_epochs", kMostSteps);
}

}  // namespace hone::data
