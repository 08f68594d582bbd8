#include "worker/train/report/step_monitor.h"

#include <cmath>

namespace hone::train {
namespace {

// One bad row may spoil a step, but not this many in a row.
constexpr int kMostFailures = 10;
constexpr int kMostFailuresAtTheEnd = 3;
// Batches of answers, in a row, that teach nothing before the log says so, and says so again.
constexpr int kFirstIdleBatches = 5;
constexpr int kMoreIdleBatches = 100;

}  // namespace

void StepMonitor::add_answers(std::int64_t step, const Written& written) {
  catch_up();
  add_metrics(written.metrics);
  state_.mutable_since_log()->mutable_samples()->Assign(written.samples.begin(),
                                                        written.samples.end());
  const std::int64_t idle = written.has_signal ? 0 : state_.batches_without_signal() + 1;
  state_.set_batches_without_signal(idle);
  if (idle % kMoreIdleBatches != kFirstIdleBatches) return;
  reporter_.warn_at(step,
                    "for {} batches in a row, all answers to a prompt have had the same reward, "
                    "which teaches nothing; "
                    "if the task is not yet learnt, check the rewards against the sampled answers, "
                    "give partial credit, or raise "
                    "temperature or num_generations",
                    idle);
}

void StepMonitor::add(std::int64_t step, Examples examples, const Work& work, const Result& result,
                      bool log) {
  const Tensor figures = result.figures.defined()
                             ? result.figures.to(result.update.scalar_type()).flatten()
                             : Tensor();
  Pending next{step,
               {},
               0,
               work,
               log,
               result.update.numel(),
               HostCopy(figures.defined() ? at::cat({result.update, figures}) : result.update)};
  for (const data::Example& example : examples) {
    next.places.push_back(example.place);
    next.tokens += example.size();
  }
  catch_up();
  pending_.emplace(std::move(next));
  if (result.update.is_cpu()) catch_up();
}

void StepMonitor::catch_up() {
  if (!pending_) return;
  const ops::Tensors parts =
      pending_->result.wait().tensor_split(at::IntArrayRef(pending_->update_size));
  const auto result = optim::UpdateResult::from(parts[0]);
  const Clock::time_point now = Clock::now();
  const std::chrono::duration<double> took = now - std::exchange(last_finish_, now);
  for (auto* totals : {state_.mutable_whole(), state_.mutable_since_log()}) {
    totals->set_steps(totals->steps() + 1);
    totals->set_examples(totals->examples() + std::ssize(pending_->places));
    totals->set_tokens(totals->tokens() + pending_->tokens);
    totals->set_shared_tokens(totals->shared_tokens() + pending_->work.shared_tokens);
    totals->set_flops(totals->flops() + pending_->work.flops);
    totals->set_seconds_at_peak(totals->seconds_at_peak() + pending_->work.seconds_at_peak);
    totals->set_seconds(totals->seconds() + took.count());
    if (!std::isfinite(result.loss)) continue;
    totals->set_loss(totals->loss() + result.loss);
    totals->set_aux_loss(totals->aux_loss() + result.aux_loss.value_or(0));
    totals->set_losses(totals->losses() + 1);
  }
  if (parts[1].numel() > 0 && std::isfinite(result.loss))
    add_metrics(objective_.metrics(parts[1].view({-1, objective_.figure_count()}).to(at::kDouble),
                                   /*is_evaluation=*/false));
  state_.set_step(pending_->step);
  if (result.skipped) {
    note_skip(*pending_, result);
  } else {
    failures_in_a_row_ = 0;
  }
  if (pending_->log) log(result);
  reporter_.step_finished(pending_->step);
  pending_.reset();
}

void StepMonitor::add_metrics(const Metrics& metrics) {
  auto& totals = *state_.mutable_since_log();
  for (const auto& [name, value] : metrics) {
    (*totals.mutable_metric_sums())[name] += value;
    ++(*totals.mutable_metric_counts())[name];
  }
}

void StepMonitor::note_skip(const Pending& pending, const optim::UpdateResult& result) {
  if (result.loss_scale > 1 && std::isfinite(result.loss)) {
    reporter_.info_at(pending.step,
                      "step {} overflowed fp16 and is skipped; the loss scale falls to {}",
                      pending.step, result.loss_scale / 2);
    return;
  }
  reporter_.warn_at(pending.step, "step {} is skipped: its {} is not finite; it has the rows on {}",
                    pending.step, std::isfinite(result.loss) ? "gradient" : "loss",
                    data::describe_places(rows_, pending.places));
  if (++failures_in_a_row_ == kMostFailures) fail_diverged();
}

void StepMonitor::log(const optim::UpdateResult& result) {
  const auto& totals = state_.since_log();
  v1::Event::Metrics metrics;
  metrics.set_step(state_.step());
  metrics.set_loss(totals.loss() / static_cast<double>(totals.losses()));
  if (result.aux_loss)
    metrics.set_aux_loss(totals.aux_loss() / static_cast<double>(totals.losses()));
  for (const auto& [name, sum] : totals.metric_sums())
    (*metrics.mutable_metrics())[name] = sum / static_cast<double>(totals.metric_counts().at(name));
  if (!metrics.metrics().empty())
    (*metrics.mutable_metrics())["num_tokens"] = static_cast<double>(state_.whole().tokens());
  *metrics.mutable_samples() = totals.samples();
  metrics.set_grad_norm(result.grad_norm);
  metrics.set_learning_rate(result.rate);
  metrics.set_steps(totals.steps());
  metrics.set_seconds(totals.seconds());
  metrics.set_tokens(totals.tokens());
  metrics.set_tokens_per_second(static_cast<double>(totals.tokens()) / totals.seconds());
  metrics.set_flops_per_second(totals.flops() / totals.seconds());
  if (totals.seconds_at_peak() > 0)
    metrics.set_peak_flops_share(totals.seconds_at_peak() / totals.seconds());
  metrics.set_peak_memory_bytes(peak_memory_bytes(model_.device()));
  history_.add_metrics(metrics);
  state_.clear_since_log();
}

void StepMonitor::check_ending(std::int64_t updates) const {
  if (failures_in_a_row_ >= kMostFailuresAtTheEnd || (updates == 0 && is_failing()))
    fail_diverged();
  if (updates == 0) {
    fail(Code::kFailedPrecondition,
         "every step overflowed fp16; train for longer, or use bf16 or fp32");
  }
}

void StepMonitor::fail_diverged() const {
  fail(Code::kFailedPrecondition,
       "the loss or its gradient was not finite for {} steps in a row, up to step {}; lower "
       "learning_rate{}",
       failures_in_a_row_, state_.step(),
       model_.dtype() == at::kHalf ? ", or use bf16 or fp32" : "");
}

}  // namespace hone::train
