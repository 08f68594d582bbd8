#include <spdlog/spdlog.h>

#include <fstream>

#include "client/cli/commands.h"
#include "client/cli/present.h"
#include "client/local_inputs.h"
#include "common/hub/repository.h"
#include "common/model_folder.h"
#include "common/spec/resolve.h"
#include "data/prepare.h"
#include "data/token_file.h"

namespace hone::cli {
namespace {

class Printer final : public Reporter {
 public:
  void event(const v1::Event& event) override { spdlog::info("{}", describe(event)); }
  void step_finished(std::int64_t /*step*/) override {}
  void checkpoint(const fs::path& /*folder*/, const v1::Checkpoint& /*checkpoint*/) override {}
  bool must_yield() const override { return false; }
};

// A folder with all of a model but its weights.
fs::path find_description(const std::string& name, const std::string& revision,
                          const v1::JobSpec& spec, const std::stop_token& stop) {
  if (name.starts_with('/')) return name;
  hub::Settings settings = hub::Settings::from_environment();
  if (spec.has_hub_token()) settings.token = spec.hub_token();
  hub::Repository repository(settings, name, revision, stop);
  repository.fetch(description_file_names(), [](const std::string&, std::int64_t) {});
  return repository.folder();
}

Task make_task(const Options& options) {
  Task task;
  v1::Job& job = *task.mutable_job() = parse_job(options);
  *job.mutable_create_time() = timestamp_now();
  auto& inputs = *task.mutable_inputs();
  for (const client::LocalInput& input : find_local_inputs(job, client::Models::kReadInPlace)) {
    inputs[*fs::path(input.path).begin()] = input.source;
  }
  for (const std::string& notice : spec::resolve(job)) spdlog::warn("warning: {}", notice);

  const v1::JobSpec& spec = job.spec();
  inputs[spec::kModelKey] =
      find_description(spec.model_name_or_path(), spec.model_revision(), spec, options.stop);
  if (spec.has_adapter_name_or_path()) {
    inputs[spec::kAdapterKey] =
        find_description(spec.adapter_name_or_path(), "main", spec, options.stop);
  }
  return task;
}

void dump(const fs::path& tokens, const std::string& path) {
  const data::TokenFile file(tokens);
  std::ofstream out(path);
  for (const data::ExampleView& example : file.examples()) {
    out << fmt::format(R"({{"input_ids": [{}], "labels": [{}]}})", fmt::join(example.ids, ", "),
                       fmt::join(example.labels, ", "))
        << '\n';
  }
  if (!out.flush()) fail_with_errno("cannot write " + path);
}

}  // namespace

void check(const Options& options) {
  Task task = make_task(options);
  if (!options.dump_file.empty() && !task.job().spec().has_train_file()) {
    refuse("--dump needs a train_file");
  }
  for (const auto& [key, path] : task.inputs()) {
    std::error_code not_there;
    if (fs::equivalent(path, options.dump_file, not_there))
      refuse("--dump would overwrite {}", key);
  }
  const TemporaryFolder prepared;
  task.set_output_dir(prepared.path());
  Printer printer;
  const v1::Summary summary = data::prepare(task, printer, options.stop);
  if (!options.dump_file.empty())
    dump(data::tokens_path(prepared.path(), "train_file"), options.dump_file);

  if (options.json) {
    print_json(to_json(summary));
  } else {
    fmt::print("{} steps of {} examples, {} steps an epoch\n", summary.total_steps(),
               summary.examples_per_step(), summary.steps_per_epoch());
  }
}

}  // namespace hone::cli
