// The commands that act on a server's jobs.
#include "client/cli/commands.h"

#include <spdlog/spdlog.h>

#include "client/cli/following.h"
#include "client/cli/present.h"
#include "client/cli/progress.h"
#include "client/local_inputs.h"
#include "client/output_folder.h"
#include "client/push.h"
#include "client/tensorboard.h"
#include "common/base/stop.h"
#include "common/spec/parse.h"
#include "common/spec/resolve.h"
#include "data/files/records.h"

namespace hone::cli {
namespace {

using client::Client;
using client::short_name;

void tell_state(const Options& options, const v1::Job& job) {
  if (options.json) print_json(job_to_json(job));
  spdlog::info("job {} is {}", short_name(job.name()), v1::Job::State_Name(job.state()));
}

}  // namespace

client::Endpoint endpoint_of(const Options& options) {
  return {options.server, rpc::Credentials::read(options.credentials)};
}

Client connect(const Options& options) { return Client(endpoint_of(options), options.stop); }

v1::Job parse_job(const Options& options) {
  const spec::Parsed parsed = spec::parse(options.spec_arguments, data::read_text);
  for (const std::string& notice : parsed.notices) spdlog::warn("warning: {}", notice);
  if (!parsed.spec.reward_funcs().empty())
    refuse("reward_funcs are functions for the Python client; here, give a reward_command");
  v1::Job job;
  *job.mutable_spec() = parsed.spec;
  return job;
}

void require_success(const v1::Job& job) {
  if (job.state() == v1::Job::SUCCEEDED) return;
  if (job.state() == v1::Job::FAILED) fail(Code::kFailedPrecondition, "{}", job.state_reason());
  fail(Code::kFailedPrecondition, "job {} is {}", short_name(job.name()),
       v1::Job::State_Name(job.state()));
}

void check_remote_folders(const Client& client, const v1::JobSpec& spec) {
  for (const auto& named : spec::named_models(spec)) {
    const std::string& path = named.second;
    if (!path.starts_with('/') || fs::is_directory(path)) continue;
    const auto has_it = [&](const v1::Worker& worker) {
      return is_within(path, worker.model_root());
    };
    if (std::ranges::none_of(client.workers(), has_it)) {
      refuse("{} is not a folder here, nor under a connected worker's --model_root", path);
    }
  }
}

void warn_of_idle_keys(const v1::JobSpec& spec) {
  if (spec.has_logging_dir())
    spdlog::warn(
        "warning: nothing is written to logging_dir; `hone download` writes the event file");
  if (spec.has_output_dir())
    spdlog::warn("warning: nothing is written to output_dir; `hone download` fetches the result");
  warn_of_idle_trackers(spec);
}

void submit(const Options& options) {
  v1::Job job = parse_job(options);
  const auto inputs = client::find_local_inputs(job, client::Models::kUpload);
  for (const std::string& notice : client::resolve_ahead(job).second)
    spdlog::warn("warning: {}", notice);
  warn_of_idle_keys(job.spec());
  const Client client = connect(options);
  check_remote_folders(client, job.spec());
  std::optional<hub::Destination> destination;
  if (job.spec().push_to_hub() && options.follow)
    destination = client::find_destination(job.spec(), options.stop);
  const v1::Job queued = client.submit(job, inputs, options.request_id);
  const std::string id = short_name(queued.name());
  if (!options.json) fmt::print("{}\n", id);
  if (options.follow) {
    std::fflush(stdout);
    see_through(options, id, job.spec().reward_command());
    if (destination) push_job(client, {id}, *destination);
    return;
  }
  if (job.spec().push_to_hub())
    spdlog::warn(
        "warning: without --follow, nothing is pushed; `hone push --job {}` does that later", id);
  if (spec::reports_to(job.spec(), "mlflow"))
    spdlog::info("`hone wait {}` sends the figures to MLflow", id);
  if (!queued.obstacle().empty()) spdlog::warn("waiting: {}", queued.obstacle());
  if (job.spec().has_reward_command())
    spdlog::warn(
        "the job waits for `hone score {} --reward_command PROGRAM`; with --follow, this command "
        "would run it",
        id);
  if (options.json) print_json(job_to_json(queued));
}

void cancel(const Options& options) { tell_state(options, connect(options).cancel(options.job)); }

void pause(const Options& options) {
  const Client client = connect(options);
  v1::Job job = client.pause(options.job);
  if (job.state() == v1::Job::RUNNING)
    spdlog::info("job {} is saving at the end of its step", short_name(job.name()));
  while (job.stopping() == v1::Interruption::PAUSED) {
    sleep_for(std::chrono::milliseconds(100), options.stop);
    job = client.get(options.job);
  }
  tell_state(options, job);
}

void resume(const Options& options) { tell_state(options, connect(options).resume(options.job)); }

void remove(const Options& options) {
  connect(options).remove(options.job);
  if (options.json) print_json({{"id", short_name(options.job)}, {"deleted", true}});
  spdlog::info("job {} is deleted", short_name(options.job));
}

void download(const Options& options) {
  const Client client = connect(options);
  client::OutputFolder output(options.output_dir);
  fs::path written = output.path();
  if (options.step) {
    const v1::Checkpoint checkpoint = client.checkpoint(options.job, *options.step);
    written = output.checkpoint_path(checkpoint.step());
    if (fs::exists(written) && !options.overwrite) {
      refuse("{} exists: choose another output_dir, or pass --overwrite_output_dir",
             written.string());
    }
    output.write_checkpoint(client, checkpoint);
  } else {
    const v1::Job job = client.get(options.job);
    if (job.state() != v1::Job::SUCCEEDED) {
      refuse("job {} has no result, as it is {}; --step fetches a checkpoint", options.job,
             v1::Job::State_Name(job.state()));
    }
    if (!options.overwrite) output.require_empty();
    if (spec::trains(job.spec())) output.replace_after(INT64_MAX);
    output.write_result(client, job.result());
    if (spec::reports_to(job.spec(), "tensorboard")) {
      const client::EventFile board(output.runs(), job);
      for (const v1::Event& event : client.history(options.job)) board.add(event);
    }
  }
  if (options.json) print_json({{"path", written}});
  spdlog::info("wrote {}", written.string());
}

}  // namespace hone::cli
