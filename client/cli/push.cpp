// `hone push`.
#include "client/push.h"

#include <spdlog/spdlog.h>

#include "client/cli/commands.h"
#include "client/cli/present.h"
#include "common/formats/model_folder.h"
#include "common/spec/keys.h"

namespace hone::cli {
namespace {

std::string push_and_tell(const fs::path& folder, const hub::Destination& destination) try {
  std::string url = client::push_folder(folder, destination);
  spdlog::info("pushed to {}", url);
  return url;
} catch (const Error& error) {
  if (error.code() != Code::kUnavailable) throw;
  fail(error.code(), "{}; `hone push` goes on from where this stopped", error.what());
}

Files files_to_push(const client::Client& client, const spec::JobReference& reference) {
  const v1::Job job = client.get(reference.job);
  if (!reference.step) require_success(job);
  Files files =
      reference.step ? client.checkpoint(job.name(), *reference.step).files() : job.result();
  files.erase(
      std::remove_if(files.begin(), files.end(),
                     [](const v1::File& file) { return !client::is_published(file.path()); }),
      files.end());
  if (std::ranges::none_of(files, client::holds_weights, &v1::File::path))
    refuse("{} has no model to push", reference.text());
  return files;
}

std::string push_files(const client::Client& client, const Files& files,
                       const hub::Destination& destination) {
  // A temporary folder may be in memory.
  const TemporaryFolder folder(make_private_folder(user_cache_folder() / "uploads"));
  client.download(files, folder.path());
  return push_and_tell(folder.path(), destination);
}

v1::JobSpec keys_of_push(Options options) {
  std::vector<std::string>& words = options.spec_arguments;
  if (!words.empty() && !words.front().starts_with("--")) words.insert(words.begin(), "--model");
  v1::JobSpec spec = parse_job(options).spec();
  if (spec.has_model_name_or_path() == !options.job.empty())
    refuse("name either a folder, or a job with --job");
  if (!spec.has_hub_model_id()) refuse("--hub_model_id is missing: say where on the Hub it goes");
  for (const spec::Field* field : spec::all_fields()) {
    if (spec::is_set(spec, *field) && !field->name().starts_with("hub_") &&
        field->name() != "model_name_or_path")
      refuse("{} does not apply to a push", field->name());
  }
  if (!options.job.empty())
    spec.set_model_name_or_path(options.job.starts_with("job:") ? options.job
                                                                : "job:" + options.job);
  return spec;
}

}  // namespace

void push_job(const client::Client& client, const spec::JobReference& job,
              const hub::Destination& destination) {
  push_files(client, files_to_push(client, job), destination);
}

void push_result(const fs::path& folder, const hub::Destination& destination) {
  push_and_tell(folder, destination);
}

void push(const Options& options) {
  const v1::JobSpec spec = keys_of_push(options);
  std::string url;
  if (const auto job = spec::JobReference::parse(spec.model_name_or_path())) {
    const client::Client client = connect(options);
    const Files files = files_to_push(client, *job);
    url = push_files(client, files, client::find_destination(spec, options.stop));
  } else {
    const fs::path folder = expand_home(spec.model_name_or_path());
    if (!fs::is_directory(folder) ||
        std::ranges::none_of(list_files(folder), client::holds_weights))
      refuse("{} is no folder with a model, an adapter or a GGUF file", spec.model_name_or_path());
    url = push_and_tell(folder, client::find_destination(spec, options.stop));
  }
  options.json ? print_json({{"url", url}}) : fmt::print("{}\n", url);
}

}  // namespace hone::cli
