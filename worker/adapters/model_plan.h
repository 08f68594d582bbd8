#pragma once

#include "common/tasks/task.h"
#include "worker/adapters/lora.h"
#include "worker/model/weights/base_weights.h"

namespace hone::adapters {

// A job's model, declared and not yet allocated: with its adapter attached, what is trained marked,
// and what is to be in 4 bits chosen. Its base's files have been checked against it.
struct ModelPlan {
  explicit ModelPlan(const Task& task);

  // Whether a result has the parameter although it is not trained, as the base has it.
  bool carries(const models::Parameter& parameter) const;
  // The tensors that the adapter's file may hold although they are not trained.
  std::set<std::string> extra_in_adapter() const;
  // Those among them that belong to what the model only carries, such as a tower.
  std::vector<const StoredTensor*> carried_in_adapter() const;
  // If the adapter records another base than this one, refuses the job, or warns if it trains on.
  void check_base(const Task& task, const std::function<std::string()>& whole_hash,
                  Reporter& reporter) const;
  // The base's config.json, for a folder with all of this model's weights in `dtype`.
  Json config_for(at::ScalarType dtype, bool tied) const;

  // It has the config, but no weights for a model that vision_tower puts together.
  fs::path folder;
  std::optional<fs::path> adapter_folder;
  std::optional<TensorFiles> adapter;
  std::optional<LoraConfig> lora;
  std::unique_ptr<models::BaseWeights> base;
  std::unique_ptr<models::Model> model;
};

}  // namespace hone::adapters
