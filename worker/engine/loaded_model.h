#pragma once

#include <memory>
#include <optional>

#include "common/tasks/task.h"
#include "worker/adapters/model_plan.h"
#include "worker/engine/device.h"
#include "worker/engine/engine.h"
#include "worker/parallel/tensor_writer.h"

namespace hone::train {

// The frozen weights of the last job, which the next takes over if it would load the very same.
struct KeptWeights {
  std::string key;
  std::vector<models::Buffer> buffers;
  // The identity of the last base that was hashed, and its hash.
  std::string hashed;
  std::string whole_hash;
};

// This rank's part of a job's model on its device, with its adapter if it has one, and the way back
// to a Hugging Face folder. The task and the ranks must outlive it.
class LoadedModel {
 public:
  LoadedModel(const Task& task, const Device& device, const parallel::Ranks& ranks,
              KeptWeights& kept, Reporter& reporter);

  const models::Model& network() const { return *model_plan_.model; }
  const ops::KernelPlan& plan() const { return network().plan(); }
  const Engine& engine() const { return *engine_; }
  // At the stage that was chosen for the job.
  const arch::MemoryModel& memory() const { return memory_; }
  const std::optional<arch::LoraConfig>& lora() const { return model_plan_.lora; }
  const models::BaseWeights& base() const { return *model_plan_.base; }
  // Its whole hash, if the job trains.
  const std::string& base_hash() const { return base_hash_; }

  // Views of what is trained, under the names that it is saved by.
  models::TensorShards trained_shards() const;

  // The rest are for all ranks to call together, with one of their groups on the host. Each leaves
  // its own part of the files in its folder.

  // Writes a folder that transformers or PEFT loads. In a checkpoint, what is trained is fp32; a
  // result of every weight that was trained in half precision takes its base's dtype. `weights` are
  // the trained shards or a copy of them, with which any thread may call it.
  enum class Purpose { kCheckpoint, kResult };
  void save(const parallel::Group& group, const fs::path& folder, Purpose purpose,
            const models::TensorShards& weights) const;
  // For any other tensors that are divided as the masters are.
  void write(const parallel::Group& group, const fs::path& folder,
             const parallel::TensorSet& tensors) const;

  // What is trained, alone and exactly. `load_trained` takes a whole folder, also one that `save`
  // wrote.
  void save_trained(const fs::path& folder) const;
  void load_trained(const fs::path& folder) const;
  // To be called after writing to the trained shards.
  void refresh() const;

 private:
  // Fits the model's linear layers to the plan, and returns that with the margin that they need.
  ops::KernelPlan apply_plan(Reporter& reporter);
  void load(const ops::KernelPlan& plan, KeptWeights& kept, Reporter& reporter);
  std::string stem() const { return lora() ? "adapter_model" : "model"; }
  std::string saved_name(const std::string& path) const;
  // What a folder has beside what is trained. Without a `dtype`, each is as the base has it.
  std::vector<parallel::UndividedTensor> carried(std::optional<at::ScalarType> dtype) const;

  const Task& task_;
  Device device_;
  adapters::ModelPlan model_plan_;
  arch::MemoryModel memory_;
  at::ScalarType base_dtype_;
  std::string base_hash_;
  parallel::Sharding sharding_;
  std::optional<ImageFeed> images_;
  std::optional<Engine> engine_;
};

}  // namespace hone::train
