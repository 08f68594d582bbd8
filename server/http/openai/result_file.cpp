#include "server/http/openai/result_file.h"

#include <fmt/ranges.h>

#include <cmath>

namespace hone::server::http {
namespace {

// OpenAI's come first. It calls the training rows' token accuracy by another name here.
constexpr std::array kColumns = {
    "train_loss",        "train_accuracy",         "valid_loss",    "valid_mean_token_accuracy",
    "train_mean_reward", "full_valid_mean_reward", "learning_rate", "grad_norm"};
using Figures = std::array<double, kColumns.size()>;

}  // namespace

Json metrics_under_openai_names(const v1::Event& event) {
  Json figures = {
      {"step", event.has_metrics() ? event.metrics().step() : event.evaluation().step()}};
  const auto take = [&](const auto& metrics, const char* ours,
                        std::initializer_list<const char*> theirs) {
    for (const char* name : theirs) {
      if (metrics.contains(ours)) figures[name] = metrics.at(ours);
    }
  };
  if (const v1::Event::Metrics& steps = event.metrics(); event.has_metrics()) {
    figures["train_loss"] = steps.loss();
    figures["learning_rate"] = steps.learning_rate();
    figures["grad_norm"] = steps.grad_norm();
    take(steps.metrics(), "mean_token_accuracy", {"train_mean_token_accuracy", "train_accuracy"});
    take(steps.metrics(), "reward", {"train_mean_reward"});
  }
  const auto& measured = event.evaluation().metrics();
  take(measured, "eval_loss", {"valid_loss", "full_valid_loss"});
  take(measured, "eval_mean_token_accuracy",
       {"valid_mean_token_accuracy", "full_valid_mean_token_accuracy"});
  take(measured, "eval_reward", {"full_valid_mean_reward"});
  return figures;
}

std::string metrics_as_csv(const JobQueue& queue, JobId id) {
  Figures none;
  none.fill(NAN);
  std::map<std::int64_t, Figures> rows;
  queue.read_all(id, 0, [&](const v1::Event& event) {
    if (event.has_resumed()) rows.erase(rows.upper_bound(event.resumed().step()), rows.end());
    const Json figures = metrics_under_openai_names(event);
    for (std::size_t at = 0; at < kColumns.size(); ++at) {
      if (figures.contains(kColumns[at]))
        rows.try_emplace(figures["step"], none).first->second[at] = figures[kColumns[at]];
    }
    return true;
  });
  std::string text = fmt::format("step,{}\n", fmt::join(kColumns, ","));
  for (const auto& [step, figures] : rows) {
    text += std::to_string(step);
    for (const double value : figures)
      text += std::isnan(value) ? "," : fmt::format(",{:.7g}", value);
    text += '\n';
  }
  return text;
}

}  // namespace hone::server::http
