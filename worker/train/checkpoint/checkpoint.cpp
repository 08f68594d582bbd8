#include "worker/train/checkpoint/checkpoint.h"

#include <map>

#include "common/base/progress.h"
#include "common/spec/resolve.h"
#include "data/prepare/pinned_inputs.h"
#include "worker/engine/device_memory.h"

namespace hone::train {
namespace {

constexpr const char* kOptimizerStem = "optimizer";
constexpr const char* kOwnStem = "pieces";
constexpr const char* kBestFolder = "best";

std::int64_t size_of(const models::TensorShards& shards) {
  std::int64_t bytes = 0;
  for (const models::TensorShard& shard : shards)
    bytes += static_cast<std::int64_t>(shard.values.nbytes());
  return bytes;
}

// The shards are runs of a few flat buffers, and the span of those in one takes one transfer.
void copy_to_host(models::TensorShards& shards) {
  const OffDevice on_the_host;
  std::map<const void*, std::vector<at::Tensor*>> by_buffer;
  for (models::TensorShard& shard : shards) {
    if (shard.values.numel() > 0) by_buffer[shard.values.storage().data()].push_back(&shard.values);
  }
  for (auto& [buffer, runs] : by_buffer) {
    std::ranges::sort(runs, {}, &at::Tensor::storage_offset);
    const std::int64_t first = runs.front()->storage_offset();
    const std::int64_t count = runs.back()->storage_offset() + runs.back()->numel() - first;
    const at::Tensor copy = HostCopy(runs.front()->as_strided({count}, {1}, first)).wait();
    for (at::Tensor* run : runs) *run = copy.narrow(0, run->storage_offset() - first, run->numel());
    note_progress();
  }
}

// Each as a tensor of its own.
models::TensorShards taken_alone(models::TensorShards shards) {
  for (models::TensorShard& shard : shards)
    shard = models::TensorShard::whole(shard.name, shard.values);
  return shards;
}

}  // namespace

Checkpoints::Checkpoints(const Task& task, const LoadedModel& model, optim::Updater& updater)
    : task_(task),
      model_(model),
      updater_(updater),
      best_(fs::path(task.scratch_dir()) / kBestFolder),
      own_best_(fs::path(task.scratch_dir()) / "own-best") {
  initial_ =
      data::pin_inputs(task, task.prepared_dir(), model.network().architecture(), model.lora());
  (*initial_.mutable_pinned())[model.lora() ? "frozen weights, whole" : "base weights, whole"] =
      model.base_hash();
}

Checkpoints::Remainder Checkpoints::begin(const fs::path& folder, ResumeState state,
                                          bool model_only) const {
  const parallel::Group& group = model_.engine().ranks().background;
  if (group.rank() > 0 && model_.memory().zero_stage() == 0) return {[] {}, true};
  models::TensorShards weights = model_.trained_shards();
  models::TensorShards moments = model_only ? models::TensorShards() : updater_.optimizer_state();
  *state.mutable_updater() = updater_.state();
  const v1::JobSpec& spec = task_.job().spec();
  state.set_asked_examples_per_step(spec.per_device_train_batch_size() * spec.num_processes() *
                                    spec.gradient_accumulation_steps());
  // Pinned memory comes in powers of two, and on a CPU the copy shares its room with training.
  const std::int64_t room = model_.network().device().is_cpu()
                                ? std::min(task_.snapshot_bytes(), task_.device().memory_bytes() -
                                                                       peak_memory_bytes(at::kCPU))
                                : task_.snapshot_bytes() / 2;
  const bool copies = size_of(weights) + size_of(moments) <= room;
  if (copies) {
    copy_to_host(weights);
    copy_to_host(moments);
  }
  if (!model_only && fs::exists(best_) && state.best().step() != state.step()) {
    fs::copy(best_, make_folder(folder) / kBestFolder,
             fs::copy_options::recursive | fs::copy_options::create_hard_links);
  }
  for (const char* name : {kReferenceFile, kRolloutsFile}) {
    if (const fs::path file = fs::path(task_.scratch_dir()) / name;
        fs::exists(file) && !model_only && group.rank() == 0)
      fs::create_hard_link(file, make_folder(folder) / name);
  }

  const auto write = [=, this] {
    model_.save(group, folder, LoadedModel::Purpose::kCheckpoint, weights);
    if (model_only) return;
    model_.write(group, folder,
                 {.stem = kOptimizerStem,
                  .shards = moments,
                  .max_shard_bytes = task_.job().spec().max_shard_size()});
    if (group.rank() > 0) return;
    write_resume_state(folder, state);
  };
  return {write, copies};
}

ResumeState Checkpoints::restore(const fs::path& folder, Reporter& reporter) const {
  ResumeState state = read_resume_state(folder);
  ResumeState ours = initial_;
  // Format 2 pins only these of the base.
  (*ours.mutable_pinned())[model_.lora() ? "frozen weights" : "base weights"] =
      model_.base().hash_of_starts();
  if (const auto warning = data::check_pins(task_, task_.prepared_dir(), ours, state))
    reporter.warn("{}", *warning);
  *state.mutable_pinned() = initial_.pinned();
  state.set_source_sha256(initial_.source_sha256());
  const bool wants_best = task_.job().spec().load_best_model_at_end() && state.has_best();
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
  if (model_.engine().ranks().size() > 1)
    parallel::write_together({}, own_best_, {kOwnStem, taken_alone(model_.trained_shards())});
}

void Checkpoints::load_best() const {
  if (model_.engine().ranks().size() == 1) return model_.load_trained(best_);
  models::load_tensors(TensorFiles(own_best_, kOwnStem), taken_alone(model_.trained_shards()));
  model_.refresh();
}

}  // namespace hone::train
