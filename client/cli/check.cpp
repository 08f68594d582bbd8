#include <absl/strings/str_replace.h>

#include "client/cli/commands.h"
#include "client/cli/dry_run.h"
#include "client/cli/model_job.h"
#include "client/cli/present.h"
#include "client/local_inputs.h"
#include "common/base/machine.h"
#include "common/base/text.h"
#include "common/spec/job_reference.h"
#include "common/spec/resolve.h"
#include "data/prepare/findings.h"
#include "data/prepare/forecast.h"
#include "data/prepare/shown_examples.h"

namespace hone::cli {
namespace {

using data::DataReport;

Table tabulate(const DataReport& report, const v1::JobSpec& spec) {
  using Part = const DataReport::Part&;
  Table table;
  const auto add = [&](const char* title, const auto& value_of) {
    std::vector<std::string>& row = table.emplace_back(1, title);
    for (Part part : report.parts()) row.push_back(fmt::to_string(value_of(part)));
  };
  add("", [](Part part) { return part.key(); });
  add("from", [](Part part) {
    return part.files_size() > 1 ? fmt::format("{} ({} files)", part.name(), part.files_size())
                                 : part.name();
  });
  if (std::ranges::any_of(report.parts(), &DataReport::Part::shares_size))
    add("mixture", data::describe_shares);
  add("shape", data::describe_shapes);
  add("ignored fields", [](Part part) {
    return part.unused_fields().empty() ? "none"
                                        : fmt::to_string(fmt::join(part.unused_fields(), ", "));
  });
  add("rows", [](Part part) { return part.rows(); });
  add("examples", [](Part part) { return part.examples(); });
  add("tokens", [](Part part) { return part.tokens(); });
  if (!spec::learns_scores(spec)) {
    add("learnt tokens", [](Part part) {
      return fmt::format("{} ({}%)", part.learnt_tokens(),
                         100 * part.learnt_tokens() / std::max<std::int64_t>(part.tokens(), 1));
    });
  }
  if (!report.problem_type().empty()) add("problem", [&](Part) { return report.problem_type(); });
  if (std::ranges::any_of(report.parts(), &DataReport::Part::labels_size))
    add("labels", data::describe_labels);
  if (std::ranges::any_of(report.parts(), &DataReport::Part::images)) {
    add("images", [](Part part) { return part.images(); });
    add("image tokens", [](Part part) { return part.image_tokens(); });
  }
  add("row length", [](Part part) {
    const DataReport::Lengths& of = part.lengths();
    return fmt::format("min {}, p50 {}, p90 {}, p99 {}, max {}", of.min(), of.p50(), of.p90(),
                       of.p99(), of.max());
  });
  add("max_length", [&](Part) { return report.max_length(); });
  add("rows cut", [](Part part) { return part.cut().count(); });
  add("rows dropped", [](Part part) { return part.dropped().count(); });
  add("duplicates", [](Part part) { return part.duplicates().count(); });
  if (report.parts_size() > 1) {
    add("overlap with training", [](Part part) {
      return part.key() == spec::kTrainKey ? "" : std::to_string(part.overlap().count());
    });
  }
  return table;
}

void print_examples(const Json& shown) {
  for (const Json& example : shown) {
    std::string text = fmt::format("\n== {}: {}", example["place"].get<std::string>(),
                                   counted(example["tokens"], "token"));
    if (example["learnt_tokens"] > 0)
      text += fmt::format(", {} of them ⟦learnt⟧", example["learnt_tokens"].dump());
    for (const char* target : {"label", "margin"}) {
      if (example.contains(target)) text += fmt::format(", {} {}", target, example[target].dump());
    }
    const bool is_pair = example.contains("is_pair");
    for (const char* lead = is_pair ? "\n-- chosen:\n" : "\n";
         const Json& sequence : example["sequences"]) {
      text += std::exchange(
          lead, is_pair ? "\n-- rejected:\n" : "\n-- packed with it, and unseen by it:\n");
      for (const Json& piece : sequence) {
        const std::string words = piece["text"];
        text += piece["learnt"] == true ? fmt::format("⟦{}⟧", words) : words;
      }
    }
    fmt::print("{}\n", without_controls(text, "\n"));
  }
}

void print_memory(const Json& devices) {
  Table table = {{"memory"}};
  for (const auto& [kind, figures] : devices.items()) {
    table.front().push_back(kind);
    for (std::size_t row = 1; const auto& [key, figure] : figures.items()) {
      if (!figure.is_number()) continue;
      if (row == table.size())
        table.push_back({absl::StrReplaceAll(key, {{"_bytes", ""}, {"_", " "}})});
      table[row++].push_back(key.ends_with("_bytes") ? format_bytes(figure) : figure.dump());
    }
  }
  fmt::print("\n");
  print_table(table);
  for (const Json& figures : devices) {
    if (const std::string obstacle = figures["obstacle"]; !obstacle.empty())
      fmt::print("{}\n", obstacle);
  }
}

void print_findings(const Json& findings, const v1::JobSpec& spec, bool as_json) {
  if (as_json) return print_json(findings);
  DataReport report;
  take_known_fields(findings, report);
  print_table(tabulate(report, spec));
  fmt::print("\n{}\n", counted(report.bad_row_count(), "bad row"));
  if (findings["examples_per_step"] > 0) {
    fmt::print("{} of {}, {} an epoch\n", counted(findings["total_steps"], "step"),
               counted(findings["examples_per_step"], "example"),
               counted(findings["steps_per_epoch"], "step"));
  }
  for (const std::string note : findings["notes"]) fmt::print("{}\n", note);
  if (!findings["memory"].empty()) print_memory(findings["memory"]);
  print_examples(findings["shown"]);
  std::fflush(stdout);
}

void check_flags(const Options& options, const Task& task) {
  if ((!options.dump_file.empty() || options.check.show() > 0) &&
      !spec::trains(task.job().spec())) {
    refuse("--dump and --show need rows to train on");
  }
  for (const Task::DataFile& file : task.uploads()) {
    std::error_code not_there;
    if (fs::equivalent(file.path(), options.dump_file, not_there))
      refuse("--dump would overwrite {}", file.name().substr(0, file.name().find('/')));
  }
}

// Only the server has the files of a `job:ID`.
void check_on_server(const Options& options, v1::Job job) {
  if (!options.dump_file.empty()) refuse("--dump needs a model on this machine, or on the Hub");
  job.set_kind(v1::Job::CHECK);
  *job.mutable_check() = options.check;
  const TemporaryFolder folder;
  run_model_job(
      options, job, folder.path(), [](const auto&) {},
      [&](const client::Client& client, const v1::Job& ended) {
        client.download(ended.result(), folder.path());
        client.remove(ended.name());
      });
  const Json findings = read_json(folder.path() / data::kFindingsFile);
  print_findings(findings, job.spec(), options.json);
  if (findings.contains("refusal")) refuse("{}", findings["refusal"].get<std::string>());
}

}  // namespace

void check(const Options& options) {
  const v1::Job job = parse_job(options);
  if (spec::first_job_reference(job)) return check_on_server(options, job);
  DryRun run(job, options.stop);
  check_flags(options, run.task());
  const auto print = [&](bool is_whole) {
    print_findings(data::findings_of(run.task(), options.check, is_whole), run.task().job().spec(),
                   options.json);
  };
  try {
    run.prepare();
  } catch (const Error&) {
    if (!run.report().parts().empty()) print(/*is_whole=*/false);
    throw;
  }
  if (!options.dump_file.empty()) data::dump_examples(run.task(), options.dump_file);
  print(/*is_whole=*/true);
}

}  // namespace hone::cli
