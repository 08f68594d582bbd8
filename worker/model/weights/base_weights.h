#pragma once

#include <deque>
#include <set>

#include "arch/architecture.h"
#include "worker/model/weights/parameters.h"
#include "worker/model/weights/tensor_io.h"

namespace hone::models {

// The weights of a Hugging Face model folder, by the paths of the model's description. The files
// are mapped, and no more than one tensor is in memory at a time.
class BaseWeights {
 public:
  // For a model that is put together from a language model, which is then the folder, and a tower.
  // Its projector is drawn from the seed, and the rows that its embeddings and head gain are the
  // mean of the others.
  struct NewTower {
    fs::path folder;
    std::uint64_t seed;
  };

  // If the description ties them, the embeddings and the head stand in for each other.
  BaseWeights(const fs::path& folder, arch::Architecture model,
              const std::optional<NewTower>& new_tower);

  // Lets the embeddings and the head that an adapter holds whole take the place of the base's.
  void take_vocabulary_from(const fs::path& adapter);
  // The names of those.
  const std::set<std::string>& replaced() const { return replaced_; }

  // Whether the files hold a head that differs from the embeddings, whatever the config says.
  bool has_own_head() const;
  // Of the largest tensor; and the least that holds what `read` gives of one.
  at::ScalarType dtype() const;
  at::ScalarType dtype_of(const Parameter& parameter, std::size_t part) const;
  // Of every byte of the base's own tensors, however they are sharded. It reads them all.
  std::string whole_hash() const;
  // Of their first 4 KiB, which is what a checkpoint of format 2 pins.
  std::string hash_of_starts() const;
  // The same only for the same files on this machine, unchanged.
  std::string identity() const;
  ops::PackedRows::Format format_of(const std::string& weight) const;

  // Refuses files that lack one of the parameters, have one more, or have one of another shape.
  void check(const Parameters& parameters) const;

  // A part of a parameter on the host, shaped as checkpoints have it. What is or is to be in 4 bits
  // comes rounded, as `dtype`. It may be a view of a file.
  Tensor read(const Parameter& parameter, std::size_t part, at::ScalarType dtype) const;
  // Fills the allocated parameters that no adapter added, or of those only the trained ones.
  void load_into(const Parameters& parameters, at::ScalarType dtype, bool only_trained) const;

 private:
  void add(const std::string& path, StoredTensor stored);
  void add_stack(const fs::path& folder, const arch::Stack& stack);
  std::string head_name() const { return model_.head.path + ".weight"; }
  bool is_leftover(const std::string& name) const;
  std::vector<std::string> table_names() const;
  // Those that the files may have for it, the likeliest first.
  std::vector<std::string> names_for(const Parameter& parameter, std::size_t part) const;
  const StoredTensor* find(const std::vector<std::string>& names) const;
  Tensor read_dense(const Parameter& parameter, std::size_t part) const;
  void fill(const ops::KernelPlan& plan, const ops::PackedRows& rows, const Parameter& parameter,
            std::size_t part, at::ScalarType dtype) const;
  bool is_drawn(const Parameter& parameter) const;
  bool has_grown(const StoredTensor& stored, const Parameter& parameter) const;
  void release() const;

  arch::Architecture model_;
  std::optional<NewTower> new_tower_;
  std::deque<TensorFiles> files_;
  StoredTensors tensors_;
  // Without an adapter's.
  StoredTensors own_;
  std::set<std::string> replaced_;
};

}  // namespace hone::models
