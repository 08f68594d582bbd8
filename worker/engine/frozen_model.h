#pragma once

#include "worker/engine/loaded_model.h"

namespace hone::train {

// A model that a job holds beside the one that it trains. Every rank has all of it.
class FrozenModel {
 public:
  // Null without a task, as data/prepare/frozen_models.h gives them. The ranks must outlive it.
  static std::unique_ptr<FrozenModel> load(std::optional<Task> task, const Device& device,
                                           const parallel::Ranks& ranks, Reporter& reporter) {
    return task ? std::make_unique<FrozenModel>(*std::move(task), device, ranks, reporter)
                : nullptr;
  }

  FrozenModel(Task task, const Device& device, const parallel::Ranks& ranks, Reporter& reporter)
      : task_(std::move(task)), model_(task_, device, ranks, weights_, reporter) {}

  const Task& task() const { return task_; }
  const Engine& engine() const { return model_.engine(); }

 private:
  Task task_;
  KeptWeights weights_;
  LoadedModel model_;
};

}  // namespace hone::train
