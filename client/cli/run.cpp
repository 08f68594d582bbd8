#include <absl/cleanup/cleanup.h>
#include <spdlog/spdlog.h>

#include "client/cli/commands.h"
#include "client/cli/following.h"
#include "client/cli/present.h"
#include "client/cli/private_service.h"
#include "client/cli/progress.h"
#include "client/mlflow.h"
#include "client/output_folder.h"
#include "client/push.h"
#include "client/report/saved_run.h"
#include "client/tensorboard.h"
#include "common/base/proto_json.h"
#include "common/formats/checkpoint_folder.h"
#include "common/spec/resolve.h"

namespace hone::cli {
namespace {

using client::OutputFolder;

// For a bare --resume_from_checkpoint. Returns whether the folder has one to go on from.
bool choose_checkpoint(v1::JobSpec& spec, const OutputFolder& output, const std::stop_token& stop) {
  if (spec.resume_from_checkpoint() != "true") return false;
  spec.clear_resume_from_checkpoint();
  const auto checkpoints = output.checkpoints();
  for (auto entry = checkpoints.rbegin(); entry != checkpoints.rend(); ++entry) {
    try {
      verify_checkpoint(entry->second, stop);
      spec.set_resume_from_checkpoint(entry->second);
      return true;
    } catch (const Error& error) {
      if (error.code() != Code::kInvalidArgument) throw;
      spdlog::warn("warning: passing over checkpoint-{}: {}", entry->first, error.what());
    }
  }
  if (!checkpoints.empty() && !spec.overwrite_output_dir()) {
    refuse("{} holds no checkpoint to go on from; --overwrite_output_dir starts anew",
           spec.output_dir());
  }
  spdlog::info("{} holds no checkpoint, so training starts from the beginning", spec.output_dir());
  return false;
}

// Decides what of the folder's content the job may replace.
void claim_folder(v1::Job job, OutputFolder& output, bool chose_checkpoint) {
  spec::resolve(job);
  const v1::JobSpec& spec = job.spec();
  const auto checkpoints = output.checkpoints();
  std::int64_t resumed_step = -1;
  for (const auto& [step, folder] : checkpoints) {
    std::error_code not_there;
    if (fs::equivalent(folder, spec.resume_from_checkpoint(), not_there)) resumed_step = step;
  }
  const bool goes_on =
      chose_checkpoint || (!checkpoints.empty() && resumed_step == checkpoints.rbegin()->first);
  if (!goes_on && !spec.overwrite_output_dir()) output.require_empty();
  if (!spec::trains(spec)) return;

  for (const auto& named : spec::named_models(spec)) {
    const std::string& input = named.second;
    const fs::path folder = fs::canonical(output.path());
    const bool is_a_checkpoint = std::ranges::any_of(checkpoints, [&](const auto& entry) {
      return fs::path(input) == folder / entry.second.filename();
    });
    if (fs::path(input) == folder || is_a_checkpoint) {
      refuse("the job reads {}, so it cannot replace what output_dir holds; choose another", input);
    }
  }
  output.replace_after(resumed_step);
}

// `on_server` has the steps of those that the folder has, and the server too.
void keep_checkpoints(const client::Client& client, const v1::WatchJobResponse& news,
                      OutputFolder& output, std::vector<std::int64_t>& on_server) {
  for (const v1::Event& event : news.events()) {
    if (!event.has_checkpoint()) continue;
    try {
      output.write_checkpoint(client, event.checkpoint());
    } catch (const Error& error) {
      // The server has already dropped it for a newer one, as this would have.
      const bool may_be_dropped =
          event.checkpoint().interim() || news.job().spec().save_total_limit() > 0;
      if (error.code() == Code::kNotFound && may_be_dropped) continue;
      throw;
    }
    output.drop_old_checkpoints(news.job().spec().save_total_limit(),
                                event.checkpoint().best_step());
    on_server.push_back(event.checkpoint().step());
    // The server shares this disk. It keeps the one that the job would go on from after a crash.
    std::erase_if(on_server, [&](std::int64_t step) {
      try {
        client.remove_checkpoint(news.job().name(), step);
        return true;
      } catch (const Error& error) {
        if (error.code() != Code::kFailedPrecondition) throw;
        return false;
      }
    });
  }
}

}  // namespace

void run(const Options& options) {
  v1::Job job = parse_job(options);
  if (const auto reference = spec::first_job_reference(job))
    refuse("{} is on a server: use `hone submit`, or fetch it with `hone download`",
           reference->text());
  if (job.spec().output_dir().empty()) refuse("output_dir is missing: say where the result goes");
  OutputFolder output(job.spec().output_dir());
  // Its server ends with it, so no download can be taken up again.
  const absl::Cleanup tidy = [&] { output.drop_unfinished_downloads(); };
  const bool chose_checkpoint = choose_checkpoint(*job.mutable_spec(), output, options.stop);
  const auto inputs = client::find_local_inputs(job, client::Models::kReadInPlace);
  claim_folder(job, output, chose_checkpoint);

  warn_of_idle_trackers(job.spec());
  std::optional<hub::Destination> destination;
  if (job.spec().push_to_hub()) destination = client::find_destination(job.spec(), options.stop);

  Progress progress;
  client::MlflowRun tracker(options.stop);
  v1::Event::Comparison comparison;
  std::optional<client::EventFile> board;
  std::vector<std::int64_t> on_server;
  bool lacks_scorer = false;
  const auto on_news = [&](const client::Client& client, const v1::WatchJobResponse& news) {
    keep_checkpoints(client, news, output, on_server);
    lacks_scorer = news.job().last_interruption().cause() == v1::Interruption::NO_SCORER;
    for (const v1::Event& event : news.events()) {
      const v1::JobSpec& spec = news.job().spec();
      if (!board && spec::reports_to(spec, "tensorboard") &&
          event.state_change().state() == v1::Job::RUNNING) {
        board.emplace(spec.has_logging_dir() ? expand_home(spec.logging_dir()) : output.runs(),
                      news.job());
      }
      if (board) board->add(event);
      if (event.has_comparison()) comparison = event.comparison();
    }
    tracker.add(news);
    progress.print_events(news);
    progress.update(news);
  };
  const auto on_end = [&](const client::Client& client, const v1::Job& ended) {
    require_success(ended);
    output.write_result(client, ended.result());
    output.drop_interim_checkpoints();
    if (spec::trains(ended.spec())) client::save_comparison(output.path(), comparison);
    progress.print(stderr, "the result is in " + job.spec().output_dir());
    if (options.json) print_json(job_to_json(ended));
  };
  try {
    run_privately(job, inputs, output.scratch(), options, on_news, on_end);
  } catch (const Error& error) {
    if ((error.code() != Code::kCancelled && !lacks_scorer) || output.checkpoints().empty()) throw;
    fail(error.code(), "{}; add --resume_from_checkpoint to go on from step {}",
         error.code() == Code::kCancelled ? "interrupted" : error.what(),
         output.checkpoints().rbegin()->first);
  }
  if (destination) push_result(output.path(), *destination);
}

}  // namespace hone::cli
