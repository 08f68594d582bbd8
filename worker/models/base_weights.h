#pragma once

#include "worker/models/model.h"
#include "worker/models/tensor_io.h"

namespace hone::models {

// The weights of a Hugging Face model folder. No more than one of them is in memory at a time.
class BaseWeights {
 public:
  // With `tied`, the embeddings and the head stand in for each other.
  BaseWeights(const fs::path& folder, bool tied) : files_(folder, "model"), tied_(tied) {}

  // Whether they hold a head that differs from the embeddings, whatever the config says.
  bool has_own_head() const;
  at::ScalarType dtype() const;
  // A hash of the start of every tensor: enough to tell models apart, without reading them whole.
  std::string fingerprint() const;
  // The same only for the same files on this machine, unchanged.
  std::string identity() const { return files_.identity() + fingerprint(); }
  ops::PackedRows::Format format_of(const std::string& weight) const;

  // Refuses files that lack a tensor of the model, have one more, or have one of another shape.
  void check(const Model& model) const;
  // A part of a parameter on the host, shaped as checkpoints have it. What is or is to be in 4 bits
  // comes rounded, as `dtype`. It may be a view of a file.
  Tensor read(const Model& model, const Parameter& parameter, std::size_t part,
              at::ScalarType dtype) const;
  // Fills all that no adapter added, or of that only what is trained.
  void load_into(const Model& model, at::ScalarType dtype, bool only_trained) const;

 private:
  std::vector<std::string> names_for(const Model& model, const Parameter& parameter,
                                     std::size_t part) const;
  const StoredTensor* find(const std::vector<std::string>& names) const;
  Tensor read_dense(const Model& model, const Parameter& parameter, std::size_t part) const;
  void fill(const ops::PackedRows& rows, const Model& model, const Parameter& parameter,
            std::size_t part, at::ScalarType dtype) const;

  TensorFiles files_;
  bool tied_;
};

}  // namespace hone::models
