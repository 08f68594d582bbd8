#include "common/report/curves.h"

#include <cmath>

#include "common/spec/methods.h"

namespace hone::report {
namespace {

enum Place { kLoss, kEvaluationLoss, kBleu, kRate, kSpeed, kNorm, kOther };

}  // namespace

Curves::Curves(const v1::JobSpec& spec)
    : has_method_metrics_(spec::method_of(spec) != spec::Method::kSft),
      kinds_(spec::main_metrics(spec)) {
  kinds_.emplace_back("loss");
}

void Curves::add(const Subject& subject, std::int64_t step, double value) {
  if (!std::isfinite(value)) return;
  auto& [runs, width] = series_[subject];
  if (runs.size() == kMostPoints && runs.back().count >= width) {
    for (std::size_t at = 0; at < kMostPoints / 2; ++at) {
      const Run first = runs[2 * at];
      const Run second = runs[2 * at + 1];
      runs[at] = {second.last_step, first.sum + second.sum, first.count + second.count};
    }
    runs.resize(kMostPoints / 2);
    width *= 2;
  }
  if (runs.empty() || runs.back().count >= width) runs.emplace_back();
  runs.back() = {step, runs.back().sum + value, runs.back().count + 1};
}

void Curves::add_evaluation(const v1::Event::Evaluation& evaluation) {
  for (const auto& entry : evaluation.metrics()) {
    const std::string& name = entry.first;
    const auto is_its_kind = [&](const std::string& kind) { return name.ends_with("_" + kind); };
    if (name == "eval_loss") {
      add({kEvaluationLoss, "Evaluation loss"}, evaluation.step(), entry.second);
    } else if (name == "eval_bleu") {
      add({kBleu, "BLEU"}, evaluation.step(), entry.second);
    } else if (name.starts_with("eval_") && std::ranges::any_of(kinds_, is_its_kind)) {
      add({kOther, name}, evaluation.step(), entry.second);
    }
  }
}

void Curves::add(const v1::Event& event) {
  if (event.has_resumed()) {
    const std::int64_t kept = event.resumed().step();
    for (auto& [subject, series] : series_)
      std::erase_if(series.runs, [&](const Run& run) { return run.last_step > kept || kept == 0; });
  }
  add_evaluation(event.evaluation());
  if (!event.has_metrics()) return;
  const v1::Event::Metrics& steps = event.metrics();
  add({kLoss, "Loss"}, steps.step(), steps.loss());
  add({kRate, "Learning rate"}, steps.step(), steps.learning_rate());
  add({kSpeed, "Tokens a second"}, steps.step(), steps.tokens_per_second());
  add({kNorm, "Gradient norm"}, steps.step(), steps.grad_norm());
  for (const auto& [name, value] : steps.metrics()) {
    if (has_method_metrics_ && name != "num_tokens") add({kOther, name}, steps.step(), value);
  }
}

std::set<Subject> Curves::subjects() const {
  std::set<Subject> all;
  for (const auto& [subject, series] : series_) all.insert(subject);
  return all;
}

std::vector<Point> Curves::points(const Subject& subject) const {
  std::vector<Point> means;
  if (!series_.contains(subject)) return means;
  for (const Run& run : series_.at(subject).runs)
    means.push_back({static_cast<double>(run.last_step), run.sum / static_cast<double>(run.count)});
  return means;
}

}  // namespace hone::report
