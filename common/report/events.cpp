#include "common/report/events.h"

#include <absl/strings/str_replace.h>
#include <fmt/format.h>

#include <map>

#include "common/base/jobs.h"
#include "common/base/pattern.h"
#include "common/base/text.h"

namespace hone::report {
namespace {

std::string describe_metrics(const google::protobuf::Map<std::string, double>& metrics) {
  std::string text;
  std::vector<std::pair<std::string, double>> sorted(metrics.begin(), metrics.end());
  std::ranges::sort(sorted, {}, [](const auto& entry) {
    return std::pair(!entry.first.ends_with("_loss"), entry.first);
  });
  for (const auto& [name, value] : sorted) {
    // The log's other formats have them all.
    static const Pattern kMinor(
        "(_per_second|_runtime|^num_tokens|terminated_length|(min|max)_length|/std|/"
        "(low|high)_[a-z]+)$",
        "metrics", Pattern::Reach::kAnywhere);
    if (kMinor.matches(name)) continue;
    text += fmt::format("  {} {:.4f}", name, value);
  }
  return text;
}

std::string one_line(const std::string& text) { return absl::StrReplaceAll(text, {{"\n", "\\n"}}); }

std::string describe_comparison(const v1::Event::Comparison& comparison) {
  std::string text = "the answers to held-out prompts:";
  for (const v1::Event::Comparison::Row& row : comparison.rows()) {
    text += "\n  prompt:     " + one_line(row.prompt());
    if (row.has_before()) text += "\n    before:   " + one_line(row.before());
    text += "\n    after:    " + one_line(row.after());
    if (!row.expected().empty()) text += "\n    expected: " + one_line(row.expected());
  }
  return text;
}

std::string describe_samples(const v1::Event::Metrics& metrics) {
  std::string text;
  for (const v1::Event::Sample& sample : metrics.samples()) {
    text += fmt::format("\n  prompt: {}\n  answer{}: {}", one_line(sample.prompt()),
                        sample.has_reward() ? fmt::format(" (reward {:.4g})", sample.reward()) : "",
                        one_line(sample.completion()));
  }
  return text;
}

std::string describe_evaluation(const v1::Event::Evaluation& evaluation) {
  return fmt::format("step {}  epoch {:.2f}{}", evaluation.step(), evaluation.epoch(),
                     describe_metrics(evaluation.metrics()));
}

}  // namespace

std::string describe(const v1::Event& event) {
  switch (event.detail_case()) {
    case v1::Event::kStateChange: {
      const auto& change = event.state_change();
      return v1::Job::State_Name(change.state()) + (change.reason().empty() ? "" : ": ") +
             change.reason();
    }
    case v1::Event::kMessage:
      return (event.message().level() == v1::Event::Message::WARNING ? "warning: " : "") +
             event.message().text();
    case v1::Event::kMetrics: {
      const auto& m = event.metrics();
      return fmt::format(
          "step {}  epoch {:.2f}  loss {:.4f}{}  grad_norm {:.3g}  lr {:.3g}  {:.0f} tokens/s  "
          "{}{}{}",
          m.step(), m.epoch(), m.loss(),
          m.has_aux_loss() ? fmt::format("  aux_loss {:.4f}", m.aux_loss()) : "", m.grad_norm(),
          m.learning_rate(), m.tokens_per_second(), format_bytes(m.peak_memory_bytes()),
          m.has_peak_flops_share()
              ? fmt::format("  {:.0f}% of peak FLOPs", 100 * m.peak_flops_share())
              : "",
          describe_metrics(m.metrics()) + describe_samples(m));
    }
    case v1::Event::kEvaluation:
      return describe_evaluation(event.evaluation());
    case v1::Event::kCheckpoint:
      return fmt::format("saved checkpoint-{} ({}{})", event.checkpoint().step(),
                         format_bytes(total_bytes(event.checkpoint().files())),
                         event.checkpoint().interim() ? ", interim" : "");
    case v1::Event::kResumed:
      return fmt::format("back at step {}; what was logged about later steps no longer counts",
                         event.resumed().step());
    case v1::Event::kCompletion:
      return fmt::format("answer {}: {}", event.completion().row() + 1, event.completion().text());
    case v1::Event::kComparison:
      return describe_comparison(event.comparison());
    default:
      return "(an event that this version of hone does not know)";
  }
}

}  // namespace hone::report
