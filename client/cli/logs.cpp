// `hone logs`.
#include <google/protobuf/util/time_util.h>

#include <array>

#include "client/cli/commands.h"
#include "client/cli/following.h"
#include "client/cli/present.h"
#include "client/cli/progress.h"
#include "common/spec/data_parts.h"
#include "common/spec/resolve.h"

namespace hone::cli {
namespace {

constexpr std::array kColumns = {"time",
                                 "step",
                                 "epoch",
                                 "loss",
                                 "grad_norm",
                                 "learning_rate",
                                 "tokens",
                                 "tokens_per_second",
                                 "peak_memory_bytes",
                                 "eval_loss",
                                 "predict_loss",
                                 "eval_bleu",
                                 "eval_chrf",
                                 "predict_bleu",
                                 "predict_chrf"};

// Those, and then the metrics of the job's method.
std::vector<std::string> columns_for(const v1::JobSpec& spec) {
  std::vector<std::string> columns(kColumns.begin(), kColumns.end());
  const auto add = [&](const std::string& name) {
    if (std::ranges::count(columns, name) == 0) columns.push_back(name);
  };
  std::vector<std::string> prefixes = {"eval_", "predict_"};
  if (spec::method_of(spec) != spec::Method::kSft) prefixes.insert(prefixes.begin(), "");
  for (const spec::DataPart& part : spec::validation_parts(spec)) prefixes.push_back(part.prefix);
  for (const std::string& prefix : prefixes) {
    add(prefix + "loss");
    for (const std::string& name : spec::main_metrics(spec)) add(prefix + name);
  }
  return columns;
}

// A row for each logged step and each evaluation. No cell holds a user's text, or needs quotes.
std::optional<std::string> csv_row(const v1::Event& event, std::span<const std::string> columns) {
  if (!event.has_metrics() && !event.has_evaluation()) return std::nullopt;
  Json figures = event.has_metrics() ? to_json(event.metrics()) : to_json(event.evaluation());
  figures.update(figures.value("metrics", Json::object()));
  std::string row = google::protobuf::util::TimeUtil::ToString(event.create_time());
  for (const std::string& column : columns.subspan(1)) {
    const std::string cell = figures.value(column, Json()).dump();
    row += "," + (cell == "null" ? "" : cell);
  }
  return row;
}

std::optional<std::string> line_for(const v1::Event& event, const std::string& format,
                                    std::span<const std::string> columns) {
  if (format == "csv") return csv_row(event, columns);
  if (format == "jsonl") return to_json(event).dump();
  return format_time(event.create_time()) + "  " + describe(event);
}

}  // namespace

void logs(const Options& options) {
  const std::string format = options.format.empty() && options.json ? "jsonl" : options.format;
  if (options.json && format != "jsonl") refuse("--json contradicts --format {}", format);
  const client::Client client = connect(options);
  const std::vector<std::string> columns = columns_for(client.get(options.job).spec());
  Progress progress;
  std::int64_t last = 0;
  const auto print = [&](const auto& events) {
    for (const v1::Event& event : events) {
      if (const auto line = line_for(event, format, columns)) progress.print(stdout, *line);
      last = event.sequence();
    }
  };

  if (format == "csv") progress.print(stdout, fmt::to_string(fmt::join(columns, ",")));
  if (options.all_events) {
    client.watch(options.job, false,
                 [&](const v1::WatchJobResponse& news) { print(news.events()); });
  } else {
    print(client.history(options.job));
  }
  if (!options.follow) return;
  follow(options, options.job, last, [&](const v1::WatchJobResponse& news) {
    print(news.events());
    progress.update(news);
  });
}

}  // namespace hone::cli
