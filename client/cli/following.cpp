#include "client/cli/following.h"

#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include "client/cli/present.h"
#include "client/cli/progress.h"
#include "client/cli/scorer.h"
#include "client/mlflow.h"
#include "common/base/stop.h"
#include "common/spec/resolve.h"
#include "common/spec/rollouts.h"

namespace hone::cli {

v1::Job follow(const Options& options, const std::string& job, std::int64_t after_sequence,
               const std::function<void(const v1::WatchJobResponse&)>& on_news) try {
  return connect(options).watch(job, true, on_news, after_sequence);
} catch (const Error& error) {
  if (error.code() != Code::kCancelled) throw;
  fail(Code::kCancelled, "detached from job {0}, which `hone cancel {0}` would stop", job);
}

void see_through(const Options& options, const std::string& id, const std::string& reward_command) {
  std::optional<Scorer> scorer;
  if (!reward_command.empty())
    scorer.emplace(endpoint_of(options), connect(options).get(id), reward_command, options.stop);
  Progress progress;
  client::MlflowRun tracker(options.stop);
  const v1::Job job = follow(options, id, 0, [&](const v1::WatchJobResponse& news) {
    progress.print_events(news);
    progress.update(news);
    tracker.add(news);
    if (scorer && !is_final(news.job().state())) scorer->check();
  });
  if (options.json) print_json(job_to_json(job));
  require_success(job);
}

// It asks in turns, as a user may have only so many streams open.
std::vector<v1::Job> follow_all(
    const Options& options, const std::vector<std::string>& ids,
    const std::function<void(std::size_t, const v1::WatchJobResponse&)>& on_news) try {
  const client::Client client = connect(options);
  std::vector<v1::Job> jobs;
  for (const std::string& id : ids) jobs.emplace_back().set_name(client.get(id).name());
  std::vector<std::int64_t> sequences(ids.size());
  std::vector trackers(ids.size(), client::MlflowRun(options.stop));
  Progress progress;
  const auto take = [&](std::size_t at, const v1::WatchJobResponse& news) {
    const std::string label = fmt::format("job {}: ", client::short_name(news.job().name()));
    for (const v1::Event& event : news.events()) {
      sequences[at] = event.sequence();
      if (event.has_state_change() || event.has_evaluation() ||
          event.message().level() == v1::Event::Message::WARNING)
        progress.print(stderr, label + describe(event));
    }
    if (const std::string& obstacle = news.job().obstacle();
        !obstacle.empty() && obstacle != jobs[at].obstacle())
      progress.print(stderr, label + "waiting: " + obstacle);
    jobs[at] = news.job();
    trackers[at].add(news);
    on_news(at, news);
  };
  for (std::size_t live = jobs.size(); live > 0;) {
    live = 0;
    for (std::size_t at = 0; at < jobs.size(); ++at) try {
        if (is_final(jobs[at].state())) continue;
        live += is_final(client
                             .watch(std::string(jobs[at].name()), false, std::bind_front(take, at),
                                    sequences[at])
                             .state())
                    ? 0
                    : 1;
      } catch (const Error& error) {
        if (error.code() != Code::kUnavailable) throw;
        ++live;
      }
    sleep_for(std::chrono::milliseconds(live == 0 ? 0 : 100 + 10 * live), options.stop);
  }
  return jobs;
} catch (const Error& error) {
  if (error.code() != Code::kCancelled) throw;
  fail(Code::kCancelled, "detached from the jobs, which go on; `hone wait {}` follows them again",
       fmt::join(ids, " "));
}

void warn_of_idle_trackers(const v1::JobSpec& spec) {
  if (spec::reports_to(spec, "wandb"))
    spdlog::warn("warning: report_to: wandb has no effect here: the Python client reports to it");
}

void wait(const Options& options) {
  if (options.jobs.size() == 1) return see_through(options, options.jobs.front());
  std::vector<std::string> faults;
  for (const v1::Job& job : follow_all(options, options.jobs, [](auto, const auto&) {})) {
    if (options.json) print_json(job_to_json(job));
    if (job.state() != v1::Job::SUCCEEDED)
      faults.push_back(fmt::format("job {} is {}", client::short_name(job.name()),
                                   v1::Job::State_Name(job.state())));
  }
  if (!faults.empty()) fail(Code::kFailedPrecondition, "{}", fmt::join(faults, "; "));
}

void score(const Options& options) {
  const std::int64_t columns =
      std::ssize(spec::scorer_columns(connect(options).get(options.job).spec()));
  if (columns == 0) refuse("job {} has no reward_command, and no reward_funcs", options.job);
  if (columns > 1)
    refuse("job {} has {} reward_funcs, and a command gives one reward; use Job.score in Python",
           options.job, columns);
  if (options.reward_command.empty()) refuse("reward_command is empty");
  see_through(options, options.job, options.reward_command);
}

}  // namespace hone::cli
