#include "server/submission.h"

#include <algorithm>
#include <map>
#include <set>

#include "common/base/error.h"
#include "common/base/files.h"
#include "common/base/limits.h"
#include "common/spec/resolve.h"

namespace hone::server {
namespace {

// Gives a job the model that `source` made, and the settings that it was trained under.
void take_model_from(const v1::Job& source, v1::Job& job) {
  v1::JobSpec& spec = *job.mutable_spec();
  if (source.state() == v1::Job::SUCCEEDED && !spec::trains(source.spec())) {
    fail(Code::kFailedPrecondition, "{} has not trained a model: it is {}", source.name(),
         source.kind() == v1::Job::GENERATE ? "a generation"
         : source.kind() == v1::Job::EXPORT ? "an export"
                                            : "an evaluation");
  }
  if (source.state() != v1::Job::SUCCEEDED) {
    fail(Code::kFailedPrecondition, "{} has not trained a model: it is {}", source.name(),
         v1::Job::State_Name(source.state()));
  }
  if (spec.has_model_name_or_path() || spec.has_adapter_name_or_path()) {
    refuse("give a job or a model, not both");
  }

  const bool adapter = spec::uses_lora(source.spec());
  for (v1::File file : source.result()) {
    file.set_path(fmt::format("{}/{}", adapter ? spec::kAdapterKey : spec::kModelKey, file.path()));
    *job.add_inputs() = file;
  }
  spec.set_model_name_or_path(adapter ? source.spec().model_name_or_path() : source.name());
  if (adapter) {
    spec.set_adapter_name_or_path(source.name());
    spec.set_model_revision(source.summary().model_commit());
    for (const v1::File& file : source.inputs()) {
      if (file.path().starts_with(fmt::format("{}/", spec::kModelKey))) *job.add_inputs() = file;
    }
  }
  if (spec.worker_labels().empty()) *spec.mutable_worker_labels() = source.spec().worker_labels();
  if (!spec.has_load_in_4bit()) spec.set_load_in_4bit(source.spec().load_in_4bit());
  if (spec.load_in_4bit() && !spec.has_use_bnb_nested_quant() &&
      source.spec().has_use_bnb_nested_quant())
    spec.set_use_bnb_nested_quant(source.spec().use_bnb_nested_quant());
  if (job.kind() != v1::Job::GENERATE) return;
  if (!spec.has_chat_template_kwargs()) {
    spec.set_chat_template_kwargs(source.spec().chat_template_kwargs());
  }
  if (!spec.has_source_prefix()) spec.set_source_prefix(source.spec().source_prefix());
}

void check_inputs(const v1::Job& job) {
  const v1::JobSpec& spec = job.spec();
  std::map<std::string, int> counts = {{spec::kModelKey, 0}, {spec::kImagesKey, 0}};
  for (const auto& [key, name] : spec::named_models(spec)) counts[key];
  if (spec.has_resume_from_checkpoint()) counts[spec::kResumeKey];
  if (spec.has_dataset_name()) counts[spec::kDatasetKey];
  std::vector<spec::DataPart> parts = spec::data_parts(spec);
  std::erase_if(parts,
                [](const auto& part) { return part.source != spec::DataPart::Source::kFiles; });
  for (const spec::DataPart& part : parts) counts[part.key];

  std::set<std::string> paths;
  for (const v1::File& file : job.inputs()) {
    checked_relative(file.path());
    const std::size_t slash = file.path().find('/');
    const auto count = counts.find(file.path().substr(0, slash));
    if (slash == std::string::npos || count == counts.end()) {
      refuse("the input {} does not lie under a key that this job uses", file.path());
    }
    if (!paths.insert(file.path()).second) refuse("the input {} is given twice", file.path());
    ++count->second;
  }
  for (const spec::DataPart& part : parts) {
    if (counts[part.key] == 0)
      refuse("{0} needs an uploaded input, such as {0}/rows.jsonl", part.key);
  }
  if (spec.has_resume_from_checkpoint() && counts[spec::kResumeKey] == 0) {
    refuse("{0} needs the checkpoint's files as inputs under {0}/", spec::kResumeKey);
  }
}

}  // namespace

Submission check_submission(const v1::Job& given, const std::optional<JobRecord>& source,
                            const SecretKey& key) {
  if (given.inputs_size() > limits::kFiles) refuse("there are more than {} files", limits::kFiles);
  JobRecord record;
  v1::Job& job = *record.mutable_job();
  job.set_kind(given.kind());
  *job.mutable_spec() = given.spec();
  *job.mutable_inputs() = given.inputs();
  if (given.has_generation()) {
    if (given.kind() != v1::Job::GENERATE) refuse("only a job of the kind GENERATE takes prompts");
    *job.mutable_generation() = given.generation();
  }
  if (given.has_conversion()) {
    if (given.kind() != v1::Job::EXPORT) refuse("only a job of the kind EXPORT takes a conversion");
    *job.mutable_conversion() = given.conversion();
  }
  // A key from a newer client would otherwise be ignored in silence.
  const auto& unknown = v1::JobSpec::GetReflection()->GetUnknownFields(job.spec());
  if (!unknown.empty()) {
    refuse("this server does not know field {} of the job's spec; it may be older than the client",
           unknown.field(0).number());
  }
  if (source) take_model_from(source->job(), job);
  std::vector<std::string> notices = spec::resolve(job);
  check_inputs(job);

  if (job.spec().hub_token() == "true") refuse("hub_token must be the token itself");
  record.set_encrypted_hub_token(source && !job.spec().has_hub_token()
                                     ? source->encrypted_hub_token()
                                     : key.encrypt(job.spec().hub_token()));
  job.mutable_spec()->clear_hub_token();
  return {record, notices};
}

}  // namespace hone::server
