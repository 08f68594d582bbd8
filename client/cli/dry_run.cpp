#include "client/cli/dry_run.h"

#include <spdlog/spdlog.h>

#include <csignal>

#include "client/cli/commands.h"
#include "client/cli/present.h"
#include "client/local_inputs.h"
#include "common/base/channel.h"
#include "common/base/machine.h"
#include "common/base/process.h"
#include "common/base/stop.h"
#include "common/spec/resolve.h"
#include "data/prepare/token_cache.h"
#include "data/staging/preparation.h"

namespace hone::cli {

DryRun::DryRun(v1::Job job, const std::stop_token& stop) : stop_(stop) {
  auto& inputs = *task_.mutable_inputs();
  inputs_ = find_local_inputs(job, client::Models::kReadInPlace);
  for (const client::LocalInput& input : inputs_) {
    Task::DataFile& upload = *task_.add_uploads();
    upload.set_name(input.path);
    upload.set_path(input.source);
    if (input.holder) inputs[spec::kImagesKey] = input.source.parent_path();
  }
  for (const std::string& notice : spec::resolve(job)) spdlog::warn("warning: {}", notice);
  *job.mutable_create_time() = timestamp_now();
  job.set_state(v1::Job::PREPARING);
  // A check is for its warnings.
  job.mutable_spec()->clear_log_level();
  *task_.mutable_job() = job;
  task_.set_output_dir(prepared_.path());
  task_.set_threads(threads_for(1));
  task_.set_token_cache(data::default_token_cache());

  const v1::JobSpec& spec = job.spec();
  const hub::Settings hub = hub::Settings::from_environment();
  task_.mutable_access()->set_hub_token(spec.has_hub_token() ? spec.hub_token() : hub.token);
  task_.mutable_access()->set_hub_cache(hub.cache);
  task_.mutable_access()->set_model_root("/");
  if (spec.has_resume_from_checkpoint())
    inputs[spec::kResumeKey] = expand_home(spec.resume_from_checkpoint());
}

void DryRun::prepare() {
  auto [ours, theirs] = Channel::make_pair();
  Process child("/proc/self/exe", {"prepare"}, std::move(theirs));
  const std::stop_callback on_stop(stop_, [&] { child.signal(SIGKILL); });
  Channel channel(std::move(ours));
  internal::TaskCommand start;
  *start.mutable_task() = task_;
  channel.send(start);
  for (internal::TaskUpdate update; channel.receive(update);) {
    const v1::Event::Message& message = update.event().message();
    if (message.level() == v1::Event::Message::WARNING ||
        message.text().starts_with("downloading "))
      spdlog::info("{}", describe(update.event()));
    if (update.has_located()) task_ = update.located();
    if (!update.has_done() && !update.has_failure()) continue;
    report_ = data::read_report(prepared_.path());
    if (update.has_failure())
      throw Error(static_cast<Code>(update.failure().code()), update.failure().message());
    return task_.mutable_job()->mutable_summary()->MergeFrom(update.done());
  }
  throw_if_stopped(stop_);
  data::fail_for_preparation(child.wait());
}

void serve_dry_runs(const Options& /*options*/) {
  data::serve_preparations(data::Weights::kLeaveOnTheHub);
}

}  // namespace hone::cli
