#include "client/cli/dry_run.h"

#include <spdlog/spdlog.h>

#include "client/cli/present.h"
#include "client/local_inputs.h"
#include "common/hub/data_files.h"
#include "common/machine.h"
#include "common/model_folder.h"
#include "common/spec/resolve.h"
#include "common/text.h"
#include "data/prepare.h"
#include "data/token_cache.h"

namespace hone::cli {
namespace {

class WarningPrinter final : public Reporter {
 public:
  void event(const v1::Event& event) override {
    if (event.message().level() == v1::Event::Message::WARNING)
      spdlog::warn("{}", without_controls(describe(event)));
  }
  void step_finished(std::int64_t /*step*/) override {}
  void checkpoint(const fs::path& /*folder*/, const v1::Checkpoint& /*checkpoint*/) override {}
  bool must_yield() const override { return false; }
};

void announce(const std::string& name, std::int64_t size) {
  if (size > 1 << 20) spdlog::info("downloading {} ({})", name, format_bytes(size));
}

// A folder with all of a model but its weights.
fs::path find_description(const std::string& name, const std::string& revision,
                          const hub::Settings& settings, const std::stop_token& stop) {
  if (name.starts_with('/')) return name;
  hub::Repository repository(settings, hub::Kind::kModel, name, revision, stop);
  repository.fetch(description_file_names(), announce);
  return repository.folder();
}

}  // namespace

DryRun::DryRun(v1::Job job, const std::stop_token& stop) : stop_(stop) {
  hub::LocalFiles local;
  auto& inputs = *task_.mutable_inputs();
  inputs_ = find_local_inputs(job, client::Models::kReadInPlace);
  for (const client::LocalInput& input : inputs_) {
    local.emplace_back(input.path, input.source);
    if (input.holder) inputs[spec::kImagesKey] = input.source.parent_path();
  }
  for (const std::string& notice : spec::resolve(job)) spdlog::warn("warning: {}", notice);
  *job.mutable_create_time() = timestamp_now();
  *task_.mutable_job() = job;
  task_.set_output_dir(prepared_.path());
  task_.set_threads(usable_cores());
  task_.set_token_cache(data::default_token_cache());

  const v1::JobSpec& spec = job.spec();
  hub::Settings hub = hub::Settings::from_environment();
  if (spec.has_hub_token()) hub.token = spec.hub_token();
  inputs[spec::kModelKey] =
      find_description(spec.model_name_or_path(), spec.model_revision(), hub, stop);
  if (spec.has_adapter_name_or_path()) {
    inputs[spec::kAdapterKey] = find_description(spec.adapter_name_or_path(), "main", hub, stop);
  }
  if (spec.has_vision_tower())
    inputs[spec::kTowerKey] = find_description(spec.vision_tower(), "main", hub, stop);
  if (spec.has_resume_from_checkpoint())
    inputs[spec::kResumeKey] = expand_home(spec.resume_from_checkpoint());
  hub::find_data_files(task_, local, hub, announce, stop);
}

void DryRun::prepare() {
  WarningPrinter printer;
  try {
    task_.mutable_job()->mutable_summary()->MergeFrom(data::prepare(task_, printer, stop_));
  } catch (const Error&) {
    report_ = data::read_report(prepared_.path());
    throw;
  }
  report_ = data::read_report(prepared_.path());
}

}  // namespace hone::cli
