#include "worker/train/report/history.h"

#include <cmath>

#include "common/spec/resolve.h"

namespace hone::train {
namespace {

constexpr const char* kStateFile = "trainer_state.json";

}  // namespace

double History::epoch_at(std::int64_t step) const {
  return step == 0
             ? 0
             : static_cast<double>(step) / static_cast<double>(job_.summary().steps_per_epoch());
}

void History::add_metrics(v1::Event::Metrics metrics) {
  metrics.set_epoch(epoch_at(metrics.step()));
  entries_.push_back({{"step", metrics.step()},
                      {"epoch", metrics.epoch()},
                      {"loss", metrics.loss()},
                      {"grad_norm", metrics.grad_norm()},
                      {"learning_rate", metrics.learning_rate()}});
  if (metrics.has_aux_loss()) entries_.back()["aux_loss"] = metrics.aux_loss();
  entries_.back().update(Metrics(metrics.metrics().begin(), metrics.metrics().end()));
  v1::Event event;
  *event.mutable_metrics() = metrics;
  reporter_.event(event);
}

void History::add_evaluation(std::int64_t step, const Metrics& metrics) {
  entries_.push_back({{"step", step}, {"epoch", epoch_at(step)}});
  entries_.back().update(metrics);
  announce(step, metrics, false);
}

void History::announce_result(std::int64_t step, const Metrics& metrics) const {
  announce(step, metrics, true);
}

void History::announce(std::int64_t step, const Metrics& metrics, bool of_result) const {
  v1::Event event;
  event.mutable_evaluation()->set_of_result(of_result);
  event.mutable_evaluation()->set_step(step);
  event.mutable_evaluation()->set_epoch(epoch_at(step));
  event.mutable_evaluation()->mutable_metrics()->insert(metrics.begin(), metrics.end());
  reporter_.event(event);
}

Json History::add_summary(const internal::ResumeState& state, double seconds, double flops,
                          const Json& more) {
  const auto& whole = state.whole();
  Json results = {{"epoch", epoch_at(state.step())},
                  {"train_loss", whole.loss() / static_cast<double>(whole.losses())},
                  {"train_runtime", seconds},
                  {"train_samples_per_second", static_cast<double>(whole.examples()) / seconds},
                  {"train_steps_per_second", static_cast<double>(state.step()) / seconds},
                  {"total_flos", flops}};
  results.update(more);
  entries_.push_back({{"step", state.step()}});
  entries_.back().update(results);
  results["train_samples"] = job_.summary().train_examples();
  return results;
}

void History::write(const fs::path& folder, const internal::ResumeState& state,
                    double flops) const {
  const v1::JobSpec& spec = job_.spec();
  const std::int64_t total = job_.summary().total_steps();
  Json json = {{"global_step", state.step()},
               {"epoch", epoch_at(state.step())},
               {"max_steps", total},
               {"num_train_epochs", static_cast<std::int64_t>(std::ceil(epoch_at(total)))},
               {"train_batch_size", spec.per_device_train_batch_size()},
               {"logging_steps", spec::steps_of(spec.logging_steps(), total)},
               {"eval_steps", spec::steps_of(spec.eval_steps(), total)},
               {"save_steps", spec::steps_of(spec.save_steps(), total)},
               {"num_input_tokens_seen", state.whole().tokens()},
               {"total_flos", flops},
               {"best_global_step", nullptr},
               {"best_metric", nullptr},
               {"best_model_checkpoint", nullptr},
               {"log_history", entries_}};
  if (state.has_best()) {
    json["best_global_step"] = state.best().step();
    json["best_metric"] = state.best().metric();
    if (spec.save_strategy() != "no") {
      json["best_model_checkpoint"] =
          fs::path(spec.output_dir()) / fmt::format("checkpoint-{}", state.best().step());
    }
  }
  write_json(folder / kStateFile, json);
}

void History::restore(const fs::path& folder) {
  entries_ = Fields(parse_object(read_file(folder / kStateFile), kStateFile), kStateFile)
                 .require<std::vector<Json>>("log_history");
}

}  // namespace hone::train
