#include <spdlog/spdlog.h>

#include "client/cli/commands.h"
#include "client/cli/present.h"
#include "client/cli/private_service.h"
#include "client/cli/progress.h"
#include "client/output_folder.h"
#include "common/spec/resolve.h"

namespace hone::cli {
namespace {

using client::OutputFolder;

void choose_checkpoint(v1::JobSpec& spec, const OutputFolder& output) {
  if (spec.resume_from_checkpoint() != "true") return;
  const auto checkpoints = output.checkpoints();
  if (checkpoints.empty()) {
    spdlog::info("{} holds no checkpoint, so training starts from the beginning",
                 spec.output_dir());
    spec.clear_resume_from_checkpoint();
  } else {
    spec.set_resume_from_checkpoint(checkpoints.rbegin()->second);
  }
}

// Decides what of the folder's content the job may replace.
void claim_folder(v1::Job job, OutputFolder& output) {
  spec::resolve(job);
  const v1::JobSpec& spec = job.spec();
  const auto checkpoints = output.checkpoints();
  std::int64_t resumed_step = -1;
  for (const auto& [step, folder] : checkpoints) {
    std::error_code not_there;
    if (fs::equivalent(folder, spec.resume_from_checkpoint(), not_there)) resumed_step = step;
  }
  const bool goes_on = !checkpoints.empty() && resumed_step == checkpoints.rbegin()->first;
  if (!goes_on && !spec.overwrite_output_dir()) output.require_empty();
  if (!spec.has_train_file()) return;

  for (const std::string& input : {spec.model_name_or_path(), spec.adapter_name_or_path()}) {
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

void keep_checkpoints(const client::Client& client, const v1::WatchJobResponse& news,
                      OutputFolder& output) {
  for (const v1::Event& event : news.events()) {
    if (!event.has_checkpoint()) continue;
    try {
      output.write_checkpoint(client, event.checkpoint());
    } catch (const Error& error) {
      // The server has already dropped it for a newer one, as this would have.
      if (error.code() == Code::kNotFound && news.job().spec().save_total_limit() > 0) continue;
      throw;
    }
    output.drop_old_checkpoints(news.job().spec().save_total_limit(),
                                event.checkpoint().best_step());
  }
}

}  // namespace

void run(const Options& options) {
  v1::Job job = parse_job(options);
  if (job.spec().output_dir().empty()) refuse("output_dir is missing: say where the result goes");
  OutputFolder output(job.spec().output_dir());
  choose_checkpoint(*job.mutable_spec(), output);
  const auto inputs = client::find_local_inputs(job, client::Models::kReadInPlace);
  claim_folder(job, output);

  Progress progress;
  const auto on_news = [&](const client::Client& client, const v1::WatchJobResponse& news) {
    keep_checkpoints(client, news, output);
    progress.print_events(news);
    progress.update(news);
  };
  const auto on_end = [&](const client::Client& client, const v1::Job& ended) {
    require_success(ended);
    output.write_result(client, ended.result());
    progress.print(stderr, "the result is in " + job.spec().output_dir());
    if (options.json) print_json(job_to_json(ended));
  };
  try {
    run_privately(job, inputs, output.scratch(), options.stop, on_news, on_end);
  } catch (const Error& error) {
    if (error.code() != Code::kCancelled || output.checkpoints().empty()) throw;
    fail(Code::kCancelled, "interrupted; add --resume_from_checkpoint to go on from step {}",
         output.checkpoints().rbegin()->first);
  }
}

}  // namespace hone::cli
