#pragma once

#include "arch/layers/module.h"
#include "worker/ops/adamw.h"

namespace hone::models {

using at::Tensor;

// Which part of a model's state this rank keeps.
struct ShardConfig {
  int rank = 0;
  int ranks = 1;
  // ZeRO's. From 1 the masters and the optimizer are divided, from 2 the gradients, and at 3 the
  // weights.
  int stage = 0;
  // The masters and the optimizer are in the host's memory.
  bool offloads = false;

  Tensor share_of(const Tensor& buffer) const {
    const std::int64_t size = buffer.numel() / ranks;
    return buffer.narrow(0, rank * size, size);
  }
};

// A flat buffer on the device. The whole of one that is divided has memory only while a pass uses
// it, and its views stay valid throughout.
struct Buffer {
  Tensor whole;
  // What this rank answers for: all of `whole`, a range of it, or if it is divided a copy of that.
  Tensor share;
  bool is_divided = false;

  // Its values are then undefined. These two do nothing to one that is not divided.
  void take_room() const;
  void let_go() const;
  bool has_room() const { return whole.storage().data() != nullptr; }
};

// The buffers of one block, or of what a stack has outside its blocks. Optimizers and ranks
// work on these, never on single parameters.
struct Unit {
  struct Sizes {
    std::int64_t frozen = 0;
    std::int64_t packed = 0;
    std::int64_t trained = 0;
  };

  // Trained parameters that are updated alike follow each other, up to the element `end`.
  struct Run {
    std::int64_t end;
    bool decays;
    double relative_rate;
  };

  arch::Role role = arch::Role::kDecoder;
  // Whether a backward pass may reach it. It does not go into a frozen stack that nothing trained
  // comes before.
  bool has_backward = true;
  // In the compute dtype.
  Buffer frozen;
  // The bytes of what is in 4 bits.
  Buffer packed;
  // These two hold the trained parameters in one layout, in the compute dtype and in fp32.
  Buffer working;
  Buffer gradient;
  std::vector<Run> runs;
  // What the optimizer updates: the range of that layout from `first`. In fp32 and on the host, its
  // master and its working copy are one.
  ops::Trained own;
  std::int64_t first = 0;

  void add_to_runs(const Run& next);
  // With zeros. It keeps frozen buffers that it has been given.
  void allocate(const Sizes& sizes, const at::TensorOptions& compute,
                const ShardConfig& shard_config);
};

}  // namespace hone::models
