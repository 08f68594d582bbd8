#include <absl/cleanup/cleanup.h>
#include <spdlog/spdlog.h>

#include "client/cli/model_job.h"
#include "client/cli/present.h"
#include "client/output_folder.h"
#include "common/formats/model_folder.h"

namespace hone::cli {
namespace {

v1::Job export_job(Options options) {
  std::vector<std::string>& words = options.spec_arguments;
  if (!words.empty() && !words.front().starts_with("--")) words.insert(words.begin(), "--model");
  v1::Job job = parse_job(options);
  job.set_kind(v1::Job::EXPORT);
  *job.mutable_conversion() = options.conversion;
  if (!options.job.empty()) job.mutable_conversion()->set_source_job(client::job_name(options.job));
  return job;
}

void report_end(const Options& options, const v1::Job& ended) {
  if (!options.output.empty()) spdlog::info("the export is in {}", options.output);
  if (options.output.empty() && !options.json) fmt::print("{}\n", client::short_name(ended.name()));
  if (options.json) print_json(job_to_json(ended));
}

void refuse_writing_over_input(v1::JobSpec spec, const fs::path& folder) {
  if (const fs::path model = expand_home(spec.model_name_or_path());
      !spec.model_name_or_path().empty() && has_adapter(model) && !spec.has_adapter_name_or_path())
    use_base_of_adapter(model, spec);
  for (const std::string& input : {spec.model_name_or_path(), spec.adapter_name_or_path()}) {
    if (std::error_code not_there;
        fs::equivalent(expand_home(input), folder, not_there) && !input.empty())
      refuse("the export reads {}, so it cannot go there; choose another --output", input);
  }
}

void export_folder(const Options& options, const v1::Job& job) {
  client::OutputFolder output(options.output);
  const absl::Cleanup tidy = [&] { output.drop_unfinished_downloads(); };
  refuse_writing_over_input(job.spec(), output.path());
  if (!options.overwrite && std::ranges::any_of(list_folder(output.path()), [&](const auto& entry) {
        return entry != output.scratch();
      }))
    refuse("{} is not empty: choose another --output, or pass --overwrite", options.output);
  output.replace_after(INT64_MAX);
  run_model_job(
      options, job, output.scratch(), [](const auto&) {},
      [&](const client::Client& client, const v1::Job& ended) {
        output.write_result(client, ended.result());
        report_end(options, ended);
      });
}

void export_file(const Options& options, const v1::Job& job) {
  const fs::path path = expand_home(options.output);
  if (fs::is_regular_file(path) && path.extension() != ".gguf")
    refuse_writing_over_input(job.spec(), fs::absolute(path).parent_path());
  report_end(options, run_job_for_file(options, job, "model.gguf"));
}

}  // namespace

void export_model(const Options& options) {
  const v1::Job job = export_job(options);
  if (!options.output.empty())
    return (options.conversion.format().starts_with("gguf") ? export_file : export_folder)(options,
                                                                                           job);
  if (!spec::first_job_reference(job)) refuse("--output is missing: say where the export goes");
  run_model_job(
      options, job, {}, [](const auto&) {},
      [&](const client::Client&, const v1::Job& ended) { report_end(options, ended); });
}

}  // namespace hone::cli
