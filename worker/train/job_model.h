#pragma once

#include <memory>
#include <optional>

#include "common/task.h"
#include "worker/adapters/blueprint.h"
#include "worker/train/compute.h"

namespace hone::train {

// The frozen weights of the last job, which the next takes over if it would load the very same.
struct KeptWeights {
  std::string key;
  ops::Tensors buffers;
};

// A job's model on its device, with its adapter if it has one, and the way back to a Hugging Face
// folder. The task must outlive it.
class JobModel {
 public:
  JobModel(const Task& task, const Compute& compute, KeptWeights& kept, Reporter& reporter);

  const models::Model& network() const { return *blueprint_.model; }
  const std::optional<shapes::LoraConfig>& lora() const { return blueprint_.lora; }
  const std::string& base_fingerprint() const { return base_fingerprint_; }

  // Views of what is trained, under the names that it is saved by.
  models::NamedTensors trained_tensors() const;

  // Writes a folder that transformers or PEFT loads. A checkpoint is fp32; a result of every weight
  // that was trained in half precision takes its base's dtype. `weights` are the trained tensors or
  // a copy of them, with which any thread may call it.
  enum class Purpose { kCheckpoint, kResult };
  void save(const fs::path& folder, Purpose purpose, const models::NamedTensors& weights) const;

  // What is trained, alone and exactly. `load_trained` also reads a folder that `save` wrote.
  void save_trained(const fs::path& folder) const;
  void load_trained(const fs::path& folder) const;

 private:
  void choose_paths(Reporter& reporter);
  void load(KeptWeights& kept, Reporter& reporter);
  std::string stem() const { return lora() ? "adapter_model" : "model"; }

  const Task& task_;
  Compute compute_;
  adapters::Blueprint blueprint_;
  at::ScalarType base_dtype_;
  std::string base_fingerprint_;
  // Those that a whole model's folder has beside what is trained, on the host.
  models::NamedTensors constants_;
};

}  // namespace hone::train
