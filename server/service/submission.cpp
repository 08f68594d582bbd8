#include "server/service/submission.h"

#include <algorithm>
#include <map>
#include <set>

#include "common/base/error.h"
#include "common/base/files.h"
#include "common/base/limits.h"
#include "common/spec/adapters.h"
#include "common/spec/resolve.h"

namespace hone::server {
namespace {

void check_inputs(const v1::Job& job) {
  const v1::JobSpec& spec = job.spec();
  std::map<std::string, int> counts = {{spec::kModelKey, 0}, {spec::kImagesKey, 0}};
  for (const auto& [key, name] : spec::named_models(spec)) counts[key];
  if (spec.has_resume_from_checkpoint()) counts[spec::kResumeKey];
  const std::vector<spec::Source> sources = spec::data_sources(spec);
  for (const spec::Source& source : sources) counts[source.key];
  std::set<std::string> paths;
  for (const v1::File& file : job.inputs()) {
    checked_relative(file.path());
    const std::string key = spec::key_of_input(file.path());
    const auto count = counts.find(key);
    if (key == file.path() || count == counts.end()) {
      refuse("the input {} does not lie under a key that this job uses", file.path());
    }
    if (!paths.insert(file.path()).second) refuse("the input {} is given twice", file.path());
    ++count->second;
  }
  for (const spec::Source& source : sources) {
    if (source.is_files && counts[source.key] == 0)
      refuse("{0} needs an uploaded input, such as {0}/rows.jsonl", source.key);
  }
  if (spec.has_resume_from_checkpoint() && counts[spec::kResumeKey] == 0) {
    refuse("{0} needs the checkpoint's files as inputs under {0}/", spec::kResumeKey);
  }
}

void check_metadata(const v1::Job& job) {
  const auto characters = [](const std::string& text) {
    return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
  };
  if (job.metadata_size() > 16) refuse("metadata may have 16 entries");
  for (const auto& [key, value] : job.metadata()) {
    if (characters(key) > 64 || characters(value) > 512)
      refuse("metadata: a key may have 64 characters, and a value 512");
  }
}

}  // namespace

Submission check_submission(const v1::Job& given, const FindAncestor& find, const SecretKey& key) {
  if (given.inputs_size() > limits::kFiles) refuse("there are more than {} files", limits::kFiles);
  JobRecord record;
  v1::Job& job = *record.mutable_job();
  job.set_kind(given.kind());
  *job.mutable_spec() = given.spec();
  *job.mutable_inputs() = given.inputs();
  *job.mutable_metadata() = given.metadata();
  job.set_requested_model(given.requested_model());
  check_metadata(job);
  if (given.has_generation()) {
    if (given.kind() != v1::Job::GENERATE) refuse("only a job of the kind GENERATE takes prompts");
    *job.mutable_generation() = given.generation();
  }
  if (given.has_conversion()) {
    if (given.kind() != v1::Job::EXPORT) refuse("only a job of the kind EXPORT takes a conversion");
    *job.mutable_conversion() = given.conversion();
  }
  if (given.has_check()) {
    if (given.kind() != v1::Job::CHECK) refuse("only a job of the kind CHECK takes a check");
    *job.mutable_check() = given.check();
  }
  // A key from a newer client would otherwise be ignored in silence.
  const auto& unknown = v1::JobSpec::GetReflection()->GetUnknownFields(job.spec());
  if (!unknown.empty()) {
    refuse("this server does not know field {} of the job's spec; it may be older than the client",
           unknown.field(0).number());
  }
  const std::string inherited_token = take_from_ancestors(job, find);
  std::vector<std::string> notices = spec::resolve(job);
  check_inputs(job);

  if (job.spec().hub_token() == "true") refuse("hub_token must be the token itself");
  record.set_encrypted_hub_token(job.spec().has_hub_token() ? key.encrypt(job.spec().hub_token())
                                                            : inherited_token);
  job.mutable_spec()->clear_hub_token();
  return {record, notices};
}

}  // namespace hone::server
