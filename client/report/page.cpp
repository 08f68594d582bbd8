#include "client/report/page.h"

#include <fmt/chrono.h>
#include <google/protobuf/reflection.h>
#include <google/protobuf/text_format.h>

#include <deque>
#include <set>

#include "client/client.h"
#include "common/base/text.h"
#include "common/report/chart.h"
#include "common/spec/data_parts.h"
#include "common/spec/keys.h"
#include "common/spec/methods.h"

namespace hone::client {
namespace {

using report::Html;
using report::tag;
using Row = std::vector<Html>;
using Runs = std::vector<Run>;

constexpr unsigned char kStyle[] = {
// NOLINT(modernize-avoid-c-arrays)
#include "page.css.inc"
};

std::string label_of(const Run& run) {
  const std::string& name = run.job.spec().run_name();
  return fmt::format("{}{}{}",
                     run.folder.empty() ? "job " + short_name(run.job.name()) : run.folder,
                     name.empty() ? "" : ": ", name);
}

Html keyed_label(const Runs& runs, const Run& run) {
  return Html::element("span", {{"class", "key " + report::style_of_line(&run - runs.data())}}) +
         label_of(run);
}

std::string utc(const google::protobuf::Timestamp& time) {
  return fmt::format("{:%Y-%m-%d %H:%M:%S}", fmt::gmtime(time.seconds()));
}

std::string between(const google::protobuf::Timestamp& start,
                    const google::protobuf::Timestamp& end) {
  const std::int64_t seconds = std::llround(seconds_of(end) - seconds_of(start));
  return fmt::format("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

Html section(const char* title, const Row& heading, const std::vector<Row>& rows,
             const char* if_empty) {
  const auto line = [](const char* cell, const Row& row) {
    Html cells;
    for (const Html& content : row) cells += tag(cell, content);
    return tag("tr", cells);
  };
  Html table = line("th", heading);
  for (const Row& row : rows) table += line("td", row);
  return tag("section",
             tag("h2", title) + (rows.empty() ? tag("p", if_empty) : tag("table", table)));
}

Html overview(const Runs& runs) {
  std::vector<Row> rows;
  for (const Run& run : runs) {
    v1::Job logged;
    for (const v1::Event& event : run.events) note_metrics(event, logged);
    const auto last = [&](const std::string& name) {
      return logged.metrics().contains(name) ? fmt::format("{:.4g}", logged.metrics().at(name))
                                             : "";
    };
    const v1::Job& job = run.job;
    const std::vector<spec::DataPart> sets = spec::validation_parts(job.spec());
    const bool failed = job.state() == v1::Job::FAILED;
    rows.push_back({keyed_label(runs, run),
                    (job.state() == v1::Job::STATE_UNSPECIFIED ? "a checkpoint"
                                                               : v1::Job::State_Name(job.state())) +
                        (failed ? ": " + job.state_reason() : ""),
                    job.spec().model_name_or_path(),
                    fmt::format("{}/{}", job.step(), job.summary().total_steps()), last("loss"),
                    last(sets.empty() ? "eval_loss" : sets.front().prefix + "loss")});
  }
  return section("Runs", {"Run", "State", "Model", "Steps", "Last loss", "Last evaluation"}, rows,
                 "");
}

Html charts(const Runs& runs) {
  std::deque<report::Curves> curves;
  std::vector<report::Line> lines;
  for (const Run& run : runs) {
    report::Curves& own = curves.emplace_back(run.job.spec());
    for (const v1::Event& event : run.events) own.add(event);
    lines.push_back({label_of(run), &own});
  }
  return report::draw_charts(lines);
}

// A data file's name says little, so its hash is shown too.
std::string setting_of(const v1::Job& job, const spec::Field& field) {
  const auto& reflection = *v1::JobSpec::GetReflection();
  const v1::JobSpec& given = job.spec();
  if (field.is_repeated()) {
    return fmt::to_string(
        fmt::join(reflection.GetRepeatedFieldRef<std::string>(given, &field), ", "));
  }
  if (!reflection.HasField(given, &field) && !field.has_default_value()) return "";
  std::string text;
  if (field.cpp_type() != spec::Field::CPPTYPE_STRING) {
    google::protobuf::TextFormat::PrintFieldValueToString(given, &field, -1, &text);
    return text;
  }
  text = reflection.GetString(given, &field);
  for (const v1::File& file : job.inputs()) {
    if (field.name().ends_with("_file") && file.path().starts_with(field.name() + "/")) {
      text += fmt::format(" ({:.8})", file.sha256());
    }
  }
  return text;
}

// Of one run, those that differ from their defaults.
Html settings(const Runs& runs) {
  Row heading = {"Key"};
  for (const Run& run : runs) heading.push_back(keyed_label(runs, run));
  std::vector<Row> rows;
  for (const spec::Field* field : spec::all_fields()) {
    Row row = {field->name()};
    std::set<std::string> values;
    if (runs.size() == 1) values.insert(setting_of({}, *field));
    for (const Run& run : runs) row.emplace_back(*values.insert(setting_of(run.job, *field)).first);
    if (values.size() > 1 && field->name() != "run_name") rows.push_back(row);
  }
  return section(runs.size() == 1 ? "Settings" : "Settings that differ", heading, rows, "None.");
}

Html attempts(const Runs& runs) {
  std::vector<Row> rows;
  for (const Run& run : runs) {
    const v1::Event* start = nullptr;
    for (const v1::Event& event : run.events) {
      if (event.has_resumed() && start) rows.back()[3] = std::to_string(event.resumed().step());
      if (!event.has_state_change()) continue;
      const auto& change = event.state_change();
      if (start) {
        rows.back()[4] = between(start->create_time(), event.create_time());
        const std::string outcome =
            change.cause() ? v1::Interruption::Cause_Name(change.cause()) : "SUCCEEDED";
        rows.back()[5] = outcome + (change.reason().empty() ? "" : ": " + change.reason());
      }
      start = change.state() == v1::Job::RUNNING ? &event : nullptr;
      if (start)
        rows.push_back({keyed_label(runs, run), change.reason(), utc(event.create_time()), "0", "",
                        "RUNNING"});
    }
  }
  return section("Attempts", {"Run", "Attempt", "Started (UTC)", "From step", "Took", "Outcome"},
                 rows, "None yet.");
}

// Those of a few steps, from the first to the last.
Html answers(const Runs& runs) {
  constexpr std::size_t kMostSteps = 8;
  std::vector<Row> rows;
  for (const Run& run : runs) {
    std::vector<const v1::Event::Metrics*> steps;
    for (const v1::Event& event : run.events) {
      if (!event.metrics().samples().empty()) steps.push_back(&event.metrics());
    }
    const std::size_t count = std::min(steps.size(), kMostSteps);
    for (std::size_t number = 0; number < count; ++number) {
      const v1::Event::Metrics& step =
          *steps[count == 1 ? 0 : number * (steps.size() - 1) / (count - 1)];
      for (const v1::Event::Sample& sample : step.samples())
        rows.push_back({keyed_label(runs, run), std::to_string(step.step()), sample.prompt(),
                        sample.completion(),
                        sample.has_reward() ? fmt::format("{:.4g}", sample.reward()) : ""});
    }
  }
  return rows.empty()
             ? Html()
             : section("Sampled answers", {"Run", "Step", "Prompt", "Answer", "Reward"}, rows, "");
}

Html held_out_answers(const Runs& runs) {
  std::vector<Row> rows;
  for (const Run& run : runs) {
    for (const v1::Event& event : run.events) {
      for (const v1::Event::Comparison::Row& row : event.comparison().rows())
        rows.push_back({keyed_label(runs, run), row.prompt(),
                        row.has_before() ? row.before() : "(not known)", row.after(),
                        row.expected()});
    }
  }
  if (rows.empty()) return {};
  return Html::element(
      "div", {{"class", "verbatim"}},
      section("Held-out prompts",
              {"Run", "Prompt", "Before training", "After training", "Expected"}, rows, ""));
}

Html checkpoints(const Runs& runs) {
  std::vector<Row> rows;
  for (const Run& run : runs) {
    for (const v1::Checkpoint& checkpoint : run.checkpoints) {
      const bool is_best = checkpoint.step() == run.checkpoints.back().best_step();
      rows.push_back({keyed_label(runs, run), std::to_string(checkpoint.step()),
                      format_bytes(total_bytes(checkpoint.files())),
                      fmt::format("{:.2f} s", checkpoint.save_seconds()),
                      is_best ? "best" : (checkpoint.interim() ? "interim" : "")});
    }
  }
  return section("Checkpoints", {"Run", "Step", "Size", "Saved in", ""}, rows, "None is kept.");
}

}  // namespace

std::string render_page(const Runs& runs) {
  const Html title = runs.size() == 1 ? "Hone: " + label_of(runs.front())
                                      : fmt::format("Hone: {} jobs", runs.size());
  Html body = tag("h1", title) + overview(runs) + charts(runs) + held_out_answers(runs) +
              answers(runs) + settings(runs);
  if (std::ranges::count(runs, "", &Run::folder) > 0) body += attempts(runs) + checkpoints(runs);
  return fmt::format(R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
{}
<style>
{}{}</style>
{}
</html>
)",
                     tag("title", title).markup(), bytes_of(std::span(kStyle, sizeof kStyle)),
                     report::chart_styles(), tag("body", body).markup());
}

}  // namespace hone::client
