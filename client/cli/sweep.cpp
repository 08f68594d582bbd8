// `hone sweep`: a job for each combination of some settings, and which did best.
#include "client/sweep.h"

#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <cmath>
#include <list>
#include <numeric>

#include "client/cli/commands.h"
#include "client/cli/following.h"
#include "client/cli/present.h"
#include "client/cli/scorer.h"
#include "client/local_inputs.h"
#include "client/push.h"
#include "common/base/stop.h"
#include "common/base/text.h"
#include "common/spec/data_parts.h"
#include "common/spec/parse.h"

namespace hone::cli {
namespace {

std::string setting_as_text(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

struct PlannedRun {
  v1::Job job;
  std::vector<client::LocalInput> inputs;
};

// Every run is checked before any is submitted.
std::vector<PlannedRun> plan_runs(const Options& options, const std::vector<Json>& grid) {
  const v1::JobSpec common = parse_job(options).spec();
  std::vector<PlannedRun> runs;
  std::set<std::string> notices;
  for (const Json& settings : grid) {
    spec::Parsed parsed{common};
    std::string name = common.has_run_name() ? common.run_name() : "sweep";
    for (const auto& [key, value] : settings.items())
      name += fmt::format("-{}={}", key, setting_as_text(value));
    parsed.spec.set_run_name(name);
    try {
      for (const auto& [key, value] : settings.items()) spec::set_key(parsed, key, value);
      if (!parsed.notices.empty()) refuse("{}", parsed.notices.front());
      PlannedRun& run = runs.emplace_back();
      *run.job.mutable_spec() = parsed.spec;
      run.inputs = client::find_local_inputs(run.job, client::Models::kUpload);
      const auto [resolved, own] = client::resolve_ahead(run.job);
      notices.insert(own.begin(), own.end());
      if (!spec::trains(resolved.spec())) refuse("a sweep needs rows to train on");
      if (options.stop_behind && resolved.spec().eval_strategy() == "no")
        refuse("--stop_behind needs evaluations: give a validation_file and eval_steps");
    } catch (const Error& error) {
      fail(error.code(), "{}: {}", name, error.what());
    }
  }
  for (const std::string& notice : notices) spdlog::warn("warning: {}", notice);
  return runs;
}

// The others find the first one's tokens in its worker's cache, and need not be sent if its rows
// are bad.
void wait_until_prepared(const Options& options, const client::Client& client, v1::Job job) {
  if (!job.obstacle().empty()) spdlog::warn("waiting: {}", job.obstacle());
  while (job.state() == v1::Job::PREPARING) {
    sleep_for(std::chrono::milliseconds(100), options.stop);
    job = client.get(job.name());
  }
  if (job.state() == v1::Job::FAILED && job.attempt() == 0)
    refuse("job {} was refused, so no other is submitted: {}", client::short_name(job.name()),
           job.state_reason());
}

void print_standings(const Options& options, const std::vector<Json>& grid,
                     const std::vector<client::Standing>& standings,
                     const std::vector<std::size_t>& order) {
  Json list = Json::array();
  Table table = {{"ID"}};
  for (const auto& [key, value] : grid.front().items()) table.front().push_back(key);
  table.front().insert(table.front().end(), {"STATE", "STEP", standings[order.front()].metric()});
  for (const std::size_t at : order) {
    const v1::Job& job = standings[at].job();
    list.emplace_back(job_to_json(job))["settings"] = grid[at];
    std::vector<std::string>& row = table.emplace_back(1, client::short_name(job.name()));
    for (const Json& value : grid[at]) row.push_back(setting_as_text(value));
    const double value = standings[at].value();
    row.insert(row.end(), {v1::Job::State_Name(job.state()),
                           fmt::format("{}/{}", job.step(), job.summary().total_steps()),
                           std::isnan(value) ? "" : fmt::format("{:.4f}", value)});
  }
  options.json ? print_json(list) : print_table(table);
}

}  // namespace

void sweep(const Options& options) {
  const std::vector<Json> grid = client::combinations_of(options.axes);
  const std::vector<PlannedRun> runs = plan_runs(options, grid);
  const v1::JobSpec& first = runs.front().job.spec();
  warn_of_idle_keys(first);
  const client::Client client = connect(options);
  const auto destination = first.push_to_hub()
                               ? std::optional(client::find_destination(first, options.stop))
                               : std::nullopt;
  std::vector<std::string> ids;
  std::list<Scorer> scorers;
  for (const PlannedRun& run : runs) {
    check_remote_folders(client, run.job.spec());
    const v1::Job queued = client.submit(run.job, run.inputs);
    spdlog::info("job {} is {}", ids.emplace_back(client::short_name(queued.name())),
                 without_controls(queued.spec().run_name()));
    if (run.job.spec().has_reward_command())
      scorers.emplace_back(endpoint_of(options), queued, run.job.spec().reward_command(),
                           options.stop);
    if (ids.size() == 1) wait_until_prepared(options, client, queued);
  }

  std::vector<client::Standing> standings(ids.size());
  follow_all(options, ids, [&](std::size_t at, const v1::WatchJobResponse& news) {
    standings[at].add(news);
    for (Scorer& scorer : scorers) scorer.check();
    if (!options.stop_behind || !standings[at].has_fallen_behind(standings)) return;
    try {
      client.cancel(ids[at]);
      spdlog::info("job {0} has fallen behind the others; `hone resume {0}` would go on with it",
                   ids[at]);
    } catch (const Error& error) {
      // It has just ended by itself.
      if (error.code() != Code::kFailedPrecondition) throw;
    }
  });

  std::vector<std::size_t> order(ids.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](std::size_t one, std::size_t other) {
    return standings[one].is_ahead_of(standings[other]);
  });
  print_standings(options, grid, standings, order);
  std::vector<std::string> ranked;
  ranked.reserve(order.size());
  for (const std::size_t at : order) ranked.push_back(ids[at]);
  write_report(options, ranked);
  if (standings[order.front()].job().state() != v1::Job::SUCCEEDED)
    fail(Code::kFailedPrecondition, "no run has succeeded");
  spdlog::info("the best is job:{}", ranked.front());
  if (destination) push_job(client, {ranked.front()}, *destination);
}

}  // namespace hone::cli
