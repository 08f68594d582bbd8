// The commands that act on a server's jobs.
#include "client/cli/commands.h"

#include <spdlog/spdlog.h>

#include "client/cli/present.h"
#include "client/cli/progress.h"
#include "client/local_inputs.h"
#include "client/output_folder.h"
#include "common/jobs.h"
#include "common/spec/parse.h"
#include "common/spec/resolve.h"

namespace hone::cli {
namespace {

using client::Client;
using client::short_name;

Client connect(const Options& options) { return {options.server, options.stop}; }

// A mistyped path would otherwise wait for ever for a worker that has it.
void check_remote_folders(const Client& client, const v1::JobSpec& spec) {
  for (const std::string& path : {spec.model_name_or_path(), spec.adapter_name_or_path()}) {
    if (!path.starts_with('/') || fs::is_directory(path)) continue;
    const auto has_it = [&](const v1::Worker& worker) {
      return is_within(path, worker.model_root());
    };
    if (std::ranges::none_of(client.workers(), has_it)) {
      refuse("{} is not a folder here, nor under a connected worker's --model_root", path);
    }
  }
}

v1::Job follow(const Options& options, bool to_the_end,
               const std::function<void(const v1::WatchJobResponse&)>& on_news) {
  try {
    return connect(options).watch(options.job, to_the_end, on_news);
  } catch (const Error& error) {
    if (error.code() != Code::kCancelled) throw;
    fail(Code::kCancelled, "detached from job {0}, which `hone cancel {0}` would stop",
         options.job);
  }
}

}  // namespace

v1::Job parse_job(const Options& options) {
  const spec::Parsed parsed = spec::parse(options.spec_arguments);
  for (const std::string& notice : parsed.notices) spdlog::warn("warning: {}", notice);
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

void submit(const Options& options) {
  v1::Job job = parse_job(options);
  const auto inputs = client::find_local_inputs(job, client::Models::kUpload);
  v1::Job resolved = job;
  for (const std::string& notice : spec::resolve(resolved)) spdlog::warn("warning: {}", notice);
  if (job.spec().has_output_dir()) {
    spdlog::warn("warning: nothing is written to output_dir; `hone download` fetches the result");
  }

  const Client client = connect(options);
  check_remote_folders(client, job.spec());
  job = client.submit(job, inputs, options.request_id);
  if (!job.obstacle().empty()) spdlog::warn("waiting: {}", job.obstacle());
  if (options.json) {
    print_json(job_to_json(job));
  } else {
    fmt::print("{}\n", short_name(job.name()));
  }
}

void logs(const Options& options) {
  Progress progress;
  follow(options, options.follow, [&](const v1::WatchJobResponse& news) {
    for (const v1::Event& event : news.events()) {
      progress.print(stdout, options.json
                                 ? to_json(event).dump()
                                 : format_time(event.create_time()) + "  " + describe(event));
    }
    if (options.follow) progress.update(news);
  });
}

void wait(const Options& options) {
  Progress progress;
  const v1::Job job = follow(options, true, [&](const v1::WatchJobResponse& news) {
    progress.print_events(news);
    progress.update(news);
  });
  if (options.json) print_json(job_to_json(job));
  require_success(job);
}

void cancel(const Options& options) {
  const v1::Job job = connect(options).cancel(options.job);
  if (options.json) print_json(job_to_json(job));
  spdlog::info("job {} is cancelled", short_name(job.name()));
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
    if (job.spec().has_train_file()) output.replace_after(INT64_MAX);
    output.write_result(client, job.result());
  }
  if (options.json) print_json({{"path", written}});
  spdlog::info("wrote {}", written.string());
}

}  // namespace hone::cli
