#include "server/service/ancestors.h"

#include "common/formats/model_folder.h"
#include "common/spec/adapters.h"
#include "common/spec/data_parts.h"
#include "common/spec/keys.h"
#include "common/spec/resolve.h"
#include "common/spec/uses.h"

namespace hone::server {
namespace {

constexpr int kLongestLineage = 64;

void require_model(const v1::Job& job) {
  const bool is_merged = job.conversion().format() == "merged";
  const std::string what = spec::only_answers(job)                       ? "a generation"
                           : job.kind() == v1::Job::CHECK                ? "a check"
                           : job.kind() == v1::Job::EXPORT && !is_merged ? "an export as GGUF"
                           : !is_merged && !spec::trains(job.spec())     ? "an evaluation"
                           : job.state() != v1::Job::SUCCEEDED ? v1::Job::State_Name(job.state())
                                                               : "";
  if (!what.empty())
    fail(Code::kFailedPrecondition, "{} has not trained a model: it is {}", job.name(), what);
}

// One job's gift to another, under one key.
class Bequest {
 public:
  Bequest(v1::Job& heir, std::string key, spec::JobReference reference, const Ancestor& ancestor)
      : heir_(heir),
        key_(std::move(key)),
        source_(ancestor.record.job()),
        reference_(std::move(reference)) {
    reference_.job = std::to_string(job_id(source_.name()));
    if (key_ == spec::kResumeKey && !ancestor.checkpoint)
      fail(Code::kFailedPrecondition, "{} has no checkpoint to resume from", source_.name());
    if (key_ == spec::kResumeKey) reference_.step = ancestor.checkpoint->step();
    if (!reference_.step) require_model(source_);
    files_ = reference_.step ? ancestor.checkpoint->files() : source_.result();
  }

  void hand_over() {
    add_lineage();
    if (key_ == spec::kResumeKey)
      return give(key_, files_, [](const std::string&) { return true; });
    const bool is_adapter = spec::trains(source_.spec()) && spec::uses_lora(source_.spec());
    if (key_ == spec::kAdapterKey && !is_adapter)
      refuse("{} is a whole model, and no adapter; give it as {}", reference_.text(),
             spec::kModelKey);
    const bool is_own = key_ == spec::kModelKey || key_ == spec::kAdapterKey;
    if (is_adapter && key_ == spec::kModelKey) make_way_for_adapter();
    give(is_adapter && is_own ? spec::kAdapterKey : key_, files_, [&](const std::string& path) {
      if (is_file_of_base(path)) return !is_adapter;
      return is_description_file(path) || is_weight_file(path, kAdapterStem);
    });
    if (is_adapter && !is_own)
      add_inputs(key_, inputs_under(source_, spec::kModelKey), is_file_of_base);
    if (is_adapter && is_own && spec().model_name_or_path().empty()) give_base();
    if (is_own) pass_on_settings();
  }

 private:
  using Filter = std::function<bool(const std::string&)>;

  v1::JobSpec& spec() { return *heir_.mutable_spec(); }

  void add_inputs(const std::string& key, const Files& files, const Filter& is_wanted) {
    for (const v1::File& file : files) {
      if (is_wanted(file.path())) (*heir_.add_inputs() = file).set_path(key + "/" + file.path());
    }
  }

  void give(const std::string& key, const Files& files, const Filter& is_wanted) {
    add_inputs(key, files, is_wanted);
    spec::rename_model(spec(), key, reference_.text());
  }

  void make_way_for_adapter() {
    if (!spec().adapter_name_or_path().empty() || (spec().has_use_peft() && !spec().use_peft()))
      refuse(
          "{0} is an adapter, which a job can only go on with; `hone export {0} --format merged` "
          "makes a job whose result is a whole model",
          reference_.text());
    spec().clear_model_name_or_path();
  }

  void give_base() {
    spec().set_model_name_or_path(source_.spec().model_name_or_path());
    spec().set_model_revision(source_.summary().model_commit());
    add_inputs(spec::kModelKey, inputs_under(source_, spec::kModelKey),
               [](const std::string&) { return true; });
    take_towers_of_base(heir_, source_);
  }

  // The rounding of an adapter's base is in its own files.
  void pass_on_settings() {
    const v1::JobSpec& trained = source_.spec();
    if (spec().worker_labels().empty()) *spec().mutable_worker_labels() = trained.worker_labels();
    if (!spec::only_answers(heir_)) return;
    if (!spec().has_chat_template_kwargs())
      spec().set_chat_template_kwargs(trained.chat_template_kwargs());
    if (!spec().has_source_prefix() && trained.has_source_prefix())
      spec().set_source_prefix(trained.source_prefix());
  }

  void add_lineage() {
    auto& lineage = *heir_.mutable_lineage();
    v1::Job::Ancestor& entry = *lineage.Add();
    const v1::JobSpec& trained = source_.spec();
    entry.set_reference(reference_.text());
    entry.set_key(key_);
    entry.set_run_name(trained.run_name());
    entry.set_method(source_.kind() == v1::Job::EXPORT ? "export" : trained.method());
    entry.set_steps(reference_.step.value_or(source_.step()));
    entry.set_model(trained.model_name_or_path());
    for (const spec::DataPart& part : spec::data_parts(trained)) {
      for (const spec::Source& source : part.sources) {
        if (part.key == spec::kTrainKey) entry.add_data(source.path);
      }
    }
    lineage.MergeFrom(source_.lineage());
    while (lineage.size() > kLongestLineage) lineage.RemoveLast();
  }

  v1::Job& heir_;
  std::string key_;
  const v1::Job& source_;
  spec::JobReference reference_;
  Files files_;
};

}  // namespace

Files inputs_under(const v1::Job& job, const std::string& key) {
  Files files;
  for (const v1::File& file : job.inputs()) {
    if (!file.path().starts_with(key + "/")) continue;
    (*files.Add() = file).set_path(file.path().substr(key.size() + 1));
  }
  return files;
}

void take_towers_of_base(v1::Job& job, const v1::Job& trained) {
  if (!spec::uses_lora(trained.spec()) || !job.spec().vision_tower_aux_list().empty()) return;
  *job.mutable_spec()->mutable_vision_tower_aux_list() = trained.spec().vision_tower_aux_list();
  for (const v1::File& file : trained.inputs()) {
    if (file.path().starts_with(spec::kTowersKey)) *job.add_inputs() = file;
  }
}

std::string take_from_ancestors(v1::Job& job, const FindAncestor& find) {
  v1::JobSpec& given = *job.mutable_spec();
  if (!spec::source_job(job).empty()) {
    if (given.has_model_name_or_path() || given.has_adapter_name_or_path())
      refuse("give a job or a model, not both");
    given.set_model_name_or_path(spec::first_job_reference(job)->text());
  }
  auto named = spec::named_models(given);
  named.emplace_back(spec::kResumeKey, given.resume_from_checkpoint());
  std::erase_if(named, [&](const auto& entry) { return spec::has_input(job, entry.first); });
  std::string hub_token;
  for (const auto& [key, name] : named) {
    const auto reference = spec::JobReference::parse(name);
    if (!reference) continue;
    const Ancestor ancestor = find(*reference);
    Bequest(job, key, *reference, ancestor).hand_over();
    if (key == spec::kModelKey || key == spec::kAdapterKey)
      hub_token = ancestor.record.encrypted_hub_token();
  }
  return hub_token;
}

Files base_for_result(const v1::Job& job) {
  const v1::JobSpec& trained = job.spec();
  if (!spec::trains(trained) || !spec::uses_lora(trained) ||
      !spec::JobReference::parse(trained.model_name_or_path()))
    return {};
  Files files = inputs_under(job, spec::kModelKey);
  files.erase(std::remove_if(files.begin(), files.end(),
                             [](const v1::File& file) { return !is_file_of_base(file.path()); }),
              files.end());
  return files;
}

}  // namespace hone::server
