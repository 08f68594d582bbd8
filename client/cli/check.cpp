#include <absl/strings/str_replace.h>

#include "client/cli/commands.h"
#include "client/cli/examples.h"
#include "client/cli/present.h"
#include "common/base/machine.h"
#include "common/base/text.h"
#include "common/spec/resolve.h"
#include "data/prepare/forecast.h"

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

// By kind of device, each figure under its title.
Json forecast_memory(const DryRun& run, std::int64_t device_bytes) {
  constexpr std::int64_t kUsualGpuBytes = std::int64_t{80} << 30;
  const v1::Job& job = run.task().job();
  Json devices = Json::object();
  for (const std::string kind : {"cpu", "cuda"}) {
    if (job.spec().backend() != "auto" && (job.spec().backend() == "cpu") != (kind == "cpu"))
      continue;
    v1::Device device;
    device.set_id(kind);
    if (kind == "cuda") device.set_compute_capability(kAda);
    device.set_memory_bytes(device_bytes > 0 ? device_bytes
                            : kind == "cpu"  ? usable_memory() / job.spec().num_processes()
                                             : kUsualGpuBytes);
    const auto [layout, peak, least, stage] =
        data::forecast(run.task(), run.task().output_dir(), device);
    devices[kind] = {{"device_bytes", device.memory_bytes()},
                     {"frozen_weights_bytes", peak.frozen_weights},
                     {"trained_weights_bytes", peak.trained_weights},
                     {"gradients_bytes", peak.gradients},
                     {"optimizer_bytes", peak.optimizer},
                     {"activations_bytes", peak.activations},
                     {"workspace_bytes", peak.workspace},
                     {"peak_bytes", peak.total()},
                     {"on_the_host_bytes", peak.on_host},
                     {"smallest_device_bytes", least},
                     {"tokens_per_pass", layout.tokens_per_pass},
                     {"recomputed_blocks", layout.recomputed_blocks},
                     {"obstacle", why_too_large(job.summary(), device).value_or("")}};
    if (job.spec().num_processes() > 1) devices[kind]["zero_stage"] = stage;
  }
  return devices;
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

void print_findings(const DryRun& run, const Json& memory, const Json& shown, bool as_json) {
  const v1::Summary& summary = run.task().job().summary();
  const std::vector notes =
      memory.empty() ? std::vector<std::string>() : data::notes_on(run.task());
  if (as_json) {
    Json json = to_json(summary);
    json.update(to_json(run.report()));
    json["memory"] = memory;
    json["notes"] = notes;
    json["shown"] = shown;
    return print_json(json);
  }
  print_table(tabulate(run.report(), run.task().job().spec()));
  fmt::print("\n{}\n", counted(run.report().bad_row_count(), "bad row"));
  if (summary.examples_per_step() > 0) {
    fmt::print("{} of {}, {} an epoch\n", counted(summary.total_steps(), "step"),
               counted(summary.examples_per_step(), "example"),
               counted(summary.steps_per_epoch(), "step"));
  }
  for (const std::string& note : notes) fmt::print("{}\n", note);
  if (!memory.empty()) print_memory(memory);
  print_examples(shown);
}

void check_flags(const Options& options, const Task& task) {
  if ((!options.dump_file.empty() || options.show > 0) && !spec::trains(task.job().spec())) {
    refuse("--dump and --show need rows to train on");
  }
  for (const Task::DataFile& file : task.uploads()) {
    std::error_code not_there;
    if (fs::equivalent(file.path(), options.dump_file, not_there))
      refuse("--dump would overwrite {}", file.name().substr(0, file.name().find('/')));
  }
}

}  // namespace

void check(const Options& options) {
  DryRun run(parse_job(options), options.stop);
  check_flags(options, run.task());
  try {
    run.prepare();
  } catch (const Error&) {
    if (!run.report().parts().empty())
      print_findings(run, Json::object(), Json::array(), options.json);
    std::fflush(stdout);
    throw;
  }
  if (!options.dump_file.empty()) dump_examples(run, options.dump_file);
  print_findings(run, forecast_memory(run, options.max_device_memory),
                 options.show > 0 ? shown_examples(run, options.show) : Json::array(),
                 options.json);
}

}  // namespace hone::cli
