// Writes tensors that may be divided among the ranks as ordinary safetensors.
#pragma once

#include "worker/model/weights/tensor_io.h"
#include "worker/parallel/group.h"

namespace hone::parallel {

// One that any rank can read whole.
struct UndividedTensor {
  std::string name;
  std::vector<std::int64_t> shape;
  at::ScalarType dtype;
  std::function<Tensor()> read;
  // As a limit in a tower's buffers may be.
  bool may_be_infinite = false;
};

struct TensorSet {
  std::string stem;
  // The same tensors on every rank, in the same order.
  models::TensorShards shards;
  std::vector<UndividedTensor> undivided;
  // Of the shards. Without one, each keeps its own.
  std::optional<at::ScalarType> dtype;
  // Without it, the first rank writes one file.
  std::optional<std::int64_t> max_shard_bytes;
};

// The tensors are dealt to the group's ranks. Each receives one of its own at a time, and writes
// whole tensors into its own shards. Refuses values that are not finite.
void write_together(const Group& group, const fs::path& folder, const TensorSet& tensors);

}  // namespace hone::parallel
