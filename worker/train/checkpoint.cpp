#include "worker/train/checkpoint.h"

#include <google/protobuf/util/json_util.h>

#include <map>

#include "common/hash.h"
#include "data/prepare.h"

namespace hone::train {
namespace {

constexpr int kFormatVersion = 1;
constexpr const char* kStateFile = "resume_state.json";
constexpr const char* kOptimizerStem = "optimizer";
constexpr const char* kBestFolder = "best";

}  // namespace

Checkpoints::Checkpoints(const Task& task, const JobModel& model, optim::Updater& updater)
    : job_(task.job()),
      model_(model),
      updater_(updater),
      best_(fs::path(task.scratch_dir()) / kBestFolder) {
  initial_.set_format_version(kFormatVersion);
  const v1::JobSpec& spec = job_.spec();
  auto& pinned = *initial_.mutable_pinned();
  pinned["training tokens"] = sha256_of_file(data::tokens_path(task.prepared_dir(), "train_file"));
  pinned["examples a step"] = std::to_string(job_.summary().examples_per_step());
  pinned["examples an epoch"] = std::to_string(job_.summary().train_examples());
  pinned["train_sampling_strategy"] = spec.train_sampling_strategy();
  pinned["seed"] = std::to_string(spec.seed());
  pinned["data_seed"] = std::to_string(spec.has_data_seed() ? spec.data_seed() : spec.seed());
  // A checkpoint of every weight does not depend on its base.
  pinned["LoRA scale"] = model.lora() ? fmt::to_string(model.lora()->scale()) : "none";
  pinned["frozen weights"] = model.lora() ? model.base_fingerprint() : "none";
}

void Checkpoints::write(const fs::path& folder, ResumeState state) const {
  model_.save(folder, JobModel::Purpose::kCheckpoint);
  if (job_.spec().save_only_model()) return;

  models::save_tensors(folder, kOptimizerStem, updater_.optimizer_state(), at::kFloat,
                       job_.spec().max_shard_size());
  if (fs::exists(best_) && state.best().step() != state.step()) {
    fs::copy(best_, folder / kBestFolder,
             fs::copy_options::recursive | fs::copy_options::create_hard_links);
  }
  *state.mutable_updater() = updater_.state();
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = options.preserve_proto_field_names = true;
  std::string json;
  if (!MessageToJsonString(state, &json, options).ok()) fail(Code::kInternal, "unprintable state");
  write_file(folder / kStateFile, json);
}

ResumeState Checkpoints::read_state(const fs::path& folder) const {
  if (!fs::exists(folder / kStateFile)) {
    refuse(
        "resume_from_checkpoint: the folder has no {}, so it is not a whole Hone checkpoint; to "
        "start "
        "from its weights, give it as the model or the adapter",
        kStateFile);
  }
  const Json json = read_json(folder / kStateFile);
  if (const int version = Fields(json, kStateFile).require<int>("format_version");
      version > kFormatVersion) {
    refuse("the checkpoint has format {}, and this Hone reads up to {}", version, kFormatVersion);
  }
  ResumeState state;
  if (const auto status = google::protobuf::util::JsonStringToMessage(json.dump(), &state);
      !status.ok()) {
    refuse("{}: {}", kStateFile, status.ToString());
  }

  Problems problems;
  for (const auto& [name, ours] : std::map(initial_.pinned().begin(), initial_.pinned().end())) {
    const std::string& theirs = (*state.mutable_pinned())[name];
    if (theirs == ours) continue;
    problems.add("the checkpoint and this job differ in their {}: {:.24} and {:.24}", name, theirs,
                 ours);
  }
  problems.refuse_if_any();
  if (state.step() > job_.summary().total_steps()) {
    refuse("the checkpoint is at step {}, and this job has only {}", state.step(),
           job_.summary().total_steps());
  }
  return state;
}

ResumeState Checkpoints::restore(const fs::path& folder) const {
  ResumeState state = read_state(folder);
  const bool wants_best = job_.spec().load_best_model_at_end() && state.has_best();
  if (wants_best) {
    const bool best_is_this = state.best().step() == state.step();
    if (!best_is_this && !fs::exists(folder / kBestFolder)) {
      refuse("load_best_model_at_end was not set when the checkpoint was saved");
    }
    model_.load_trained(best_is_this ? folder : folder / kBestFolder);
    keep_as_best();
  }
  model_.load_trained(folder);
  models::load_tensors(TensorFiles(folder, kOptimizerStem), updater_.optimizer_state());
  updater_.restore(state.updater());
  return state;
}

void Checkpoints::keep_as_best() const {
  // A checkpoint that is still being sent has links to the old files, so they are not overwritten.
  fs::remove_all(best_);
  model_.save_trained(best_);
}

}  // namespace hone::train
