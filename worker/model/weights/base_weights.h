#pragma once

#include <set>

#include "worker/model/model.h"
#include "worker/model/weights/tensor_io.h"

namespace hone::models {

// The weights of a Hugging Face model folder. No more than one of them is in memory at a time.
class BaseWeights {
 public:
  // For a new LLaVA the folder is a language model's. Its projector is drawn by the seed, and rows
  // that its embeddings and head gain are the mean of the others.
  struct NewLlava {
    fs::path tower;
    std::uint64_t seed;
  };

  // If the config ties them, the embeddings and the head stand in for each other.
  BaseWeights(const fs::path& folder, const arch::ModelConfig& config,
              const std::optional<NewLlava>& fresh);

  // Lets the embeddings and the head that an adapter holds whole take the place of the base's.
  void take_vocabulary_from(const fs::path& adapter);
  // The names of those.
  const std::set<std::string>& replaced() const { return replaced_; }

  // Whether they hold a head that differs from the embeddings, whatever the config says.
  bool has_own_head() const;
  // Of the largest tensor; and the least that holds what `read` gives of one.
  at::ScalarType dtype() const;
  at::ScalarType dtype_of(const Model& model, const Parameter& parameter, std::size_t part) const;
  // Of every byte of the base's own tensors, however they are sharded. It reads them all.
  std::string whole_hash() const;
  // Of their first 4 KiB, which is what a checkpoint of format 2 pins.
  std::string hash_of_starts() const;
  // The same only for the same files on this machine, unchanged.
  std::string identity() const;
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
  void fill(const ops::KernelPlan& plan, const ops::PackedRows& rows, const Model& model,
            const Parameter& parameter, std::size_t part, at::ScalarType dtype) const;

  bool is_drawn(const Parameter& parameter) const;
  bool has_grown(const StoredTensor& stored, const Parameter& parameter) const;
  void release() const;

  std::deque<TensorFiles> files_;
  // By the model's own paths.
  StoredTensors tensors_;
  // Without an adapter's.
  StoredTensors own_;
  std::set<std::string> replaced_;
  std::optional<NewLlava> fresh_;
  bool tied_;
};

}  // namespace hone::models
