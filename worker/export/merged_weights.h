#pragma once

#include "worker/adapters/model_plan.h"

namespace hone::exports {

// A job's model with its adapter summed in, read from their files a tensor at a time.
class MergedWeights {
 public:
  struct Entry {
    // As transformers' checkpoints have them.
    std::string name;
    std::vector<std::int64_t> shape;
    // They differ for a head that was tied until its adapter was merged.
    const arch::Module* module;
    const models::Parameter* parameter;
    std::size_t part;
  };

  explicit MergedWeights(const Task& task);

  const adapters::ModelPlan& model_plan() const { return model_plan_; }
  const std::vector<Entry>& entries() const { return entries_; }
  // Whether the head is still the embeddings, and so has no entry.
  bool is_tied() const { return is_tied_; }

  // In fp32 where an adapter changes it, and otherwise as it is stored. It is not to be written to.
  at::Tensor read(const Entry& entry) const;

  // The same for one of StoredWeights::carried, in its own dtype.
  at::Tensor read_carried(const std::string& path) const;

  // A tensor of the adapter's own, in fp32.
  at::Tensor read_added(const std::string& name, const std::vector<std::int64_t>& shape) const;

 private:
  // base + scale * B A, for each matrix of `base`, which is [..., outputs, inputs]. DoRA's rows get
  // their lengths.
  at::Tensor merged(const at::Tensor& base, const arch::LoraTerm& term) const;
  const StoredTensor* find_in_adapter(const std::string& name) const;

  adapters::ModelPlan model_plan_;
  const std::optional<TensorFiles>& adapter_ = model_plan_.adapter;
  std::vector<Entry> entries_;
  bool is_tied_;
};

// Of `f32`, `f16` or `bf16`.
at::ScalarType dtype_named(const std::string& type);
// Contiguous. Refuses values that the type cannot hold.
at::Tensor rounded(const at::Tensor& values, at::ScalarType dtype, const std::string& name);

}  // namespace hone::exports
