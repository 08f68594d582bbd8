#pragma once

#include "arch/stored_weights.h"
#include "worker/model/weights/parameters.h"
#include "worker/model/weights/tensor_io.h"

namespace hone::models {

// Reads a model's stored weights as tensors. No more than one is in memory at a time.
class BaseWeights {
 public:
  // The projector of a new tower is drawn from the seed, and the rows that the embeddings and the
  // head gain with it or with new tokens are the mean of the others.
  BaseWeights(arch::StoredWeights stored, std::uint64_t seed)
      : stored_(std::move(stored)), seed_(seed) {}

  const arch::StoredWeights& stored() const { return stored_; }

  // Of the largest tensor; and the least that holds what `read` gives of one.
  at::ScalarType dtype() const;
  at::ScalarType dtype_of(const Parameter& parameter, std::size_t part) const;
  // Of every byte of the base's own tensors, however they are sharded. It reads them all.
  std::string whole_hash() const;
  // Of their first 4 KiB, which is what a checkpoint of format 2 pins.
  std::string hash_of_starts() const;

  ops::PackedRows::Format format_of(const std::string& weight) const;

  // A part of a parameter on the host, shaped as checkpoints have it. What is or is to be in 4 bits
  // comes rounded, as `dtype`. It may be a view of a file.
  Tensor read(const Parameter& parameter, std::size_t part, at::ScalarType dtype) const;
  // One of StoredWeights::carried, by its path. What is in 4 bits is expanded to `dtype()`.
  TensorHeader header_of_carried(const std::string& path) const;
  Tensor read_carried(const std::string& path) const;
  // Fills the allocated parameters that no adapter added, or of those only the trained ones.
  void load_into(const Parameters& parameters, at::ScalarType dtype, bool only_trained) const;

 private:
  // A matrix that is stored in 4 bits, in fp32.
  Tensor expanded(const std::string& name, std::int64_t rows, std::int64_t columns) const;
  Tensor read_stored(const StoredTensor& stored, const std::vector<std::int64_t>& shape) const;
  Tensor read_dense(const Parameter& parameter, std::size_t part) const;
  void fill(const ops::KernelPlan& plan, const ops::PackedRows& rows, const Parameter& parameter,
            std::size_t part, at::ScalarType dtype) const;

  arch::StoredWeights stored_;
  std::uint64_t seed_;
};

}  // namespace hone::models
