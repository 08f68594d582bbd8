#pragma once

#include <memory>
#include <optional>

#include "common/task.h"
#include "shapes/memory.h"
#include "worker/adapters/lora_config.h"
#include "worker/models/tensor_io.h"
#include "worker/train/compute.h"

namespace hone::train {

// The frozen weights of the last job, which the next takes over if it would load the very same.
struct KeptWeights {
  std::string key;
  // By unit.
  ops::Tensors buffers;
};

// A job's model on its device, with its adapter if it has one, and the way back to a Hugging Face
// folder. The task must outlive it.
class JobModel {
 public:
  JobModel(const Task& task, const Compute& compute, KeptWeights& kept, Reporter& reporter);

  const models::Decoder& decoder() const { return *decoder_; }
  const std::optional<adapters::LoraConfig>& lora() const { return lora_; }
  const std::string& base_fingerprint() const { return base_fingerprint_; }
  // How much of a step fits beside the weights.
  shapes::Layout plan_layout() const;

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
  void load(const models::BaseWeights& base, bool stored_tied, KeptWeights& kept,
            Reporter& reporter);
  std::string stem() const { return lora_ ? "adapter_model" : "model"; }
  void write_config(const fs::path& folder, at::ScalarType dtype) const;

  const Task& task_;
  Compute compute_;
  at::ScalarType base_dtype_;
  std::string base_fingerprint_;
  std::optional<adapters::LoraConfig> lora_;
  std::unique_ptr<models::Decoder> decoder_;
};

}  // namespace hone::train
