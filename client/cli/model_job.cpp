#include "client/cli/model_job.h"

#include <spdlog/spdlog.h>

#include <thread>

#include "client/cli/present.h"
#include "client/cli/private_service.h"
#include "client/cli/progress.h"
#include "common/base/stop.h"
#include "common/base/text.h"

namespace hone::cli {

namespace {

// Says why the job waits, when that is for others; a stream of events says nothing of it.
void explain_waits(const Options& options, const std::string& name,
                   const std::stop_token& done) try {
  const client::Client client(endpoint_of(options), done);
  for (std::string said; sleep_for(std::chrono::seconds(2), done);) {
    const v1::Job job = client.get(name);
    const std::string& reason = job.waiting_reason();
    if (!reason.empty() && job.obstacle().empty() && std::exchange(said, reason) != reason)
      spdlog::info("waiting: {}", reason);
  }
} catch (const Error& error) {
  spdlog::debug("{}", error.what());
}

}  // namespace

void run_model_job(const Options& options, v1::Job job, const fs::path& scratch,
                   const std::function<void(const v1::Event&)>& on_event,
                   const std::function<void(const client::Client&, const v1::Job&)>& on_success) {
  Progress progress;
  const auto on_news = [&](const client::Client&, const v1::WatchJobResponse& news) {
    for (const v1::Event& event : news.events()) {
      on_event(event);
      if (event.has_message()) progress.print(stderr, describe(event));
    }
    progress.update(news);
  };
  const auto on_end = [&](const client::Client& client, const v1::Job& ended) {
    require_success(ended);
    on_success(client, ended);
  };

  if (!spec::first_job_reference(job)) {
    if (options.server != environment("HONE_SERVER").value_or(rpc::kDefaultAddress)) {
      spdlog::warn("warning: --server has no effect: without --job, the model runs here");
    }
    const auto inputs =
        client::find_local_inputs(job, client::Models::kReadInPlace, options.messages_file);
    return run_privately(job, inputs, scratch, options, on_news, on_end);
  }
  if (!options.device.empty() || options.threads > 0)
    spdlog::warn(
        "warning: --device and --threads have no effect: with --job, a worker runs the model");
  const auto inputs = client::find_local_inputs(
      job,
      job.kind() == v1::Job::CHECK ? client::Models::kUploadDescription : client::Models::kUpload,
      options.messages_file);
  const client::Client client = connect(options);
  const std::string name = client.submit(job, inputs).name();
  const std::jthread herald(
      [&](const std::stop_token& done) { explain_waits(options, name, done); });
  v1::Job ended;
  try {
    ended = client.watch(name, true, std::bind_front(on_news, std::cref(client)));
  } catch (const Error&) {
    // Nobody is left to take what it makes.
    if (options.stop.stop_requested()) client::Client(endpoint_of(options)).cancel(name);
    throw;
  }
  on_end(client, ended);
}

v1::Job run_job_for_file(const Options& options, const v1::Job& job, const std::string& name) {
  const fs::path path = expand_home(options.output);
  if (fs::is_directory(path) || !path.has_filename())
    refuse("--output must name a file, such as {}", (fs::path(options.output) / name).string());
  if (fs::exists(path) && !options.overwrite)
    refuse("{} exists: choose another --output, or pass --overwrite", options.output);
  const TemporaryFolder scratch(path.parent_path());
  v1::Job result;
  run_model_job(
      options, job, scratch.path(), [](const auto&) {},
      [&](const client::Client& client, const v1::Job& ended) {
        client.download(ended.result(), scratch.path());
        rename_durably(scratch.path() / name, path);
        result = ended;
      });
  return result;
}

}  // namespace hone::cli
