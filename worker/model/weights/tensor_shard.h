#pragma once

#include <string>
#include <vector>

#include "worker/ops/autograd.h"

namespace hone::models {

using at::Tensor;

// A rank's part of a tensor of a checkpoint: a run of its values. It may be all of them, or none.
struct TensorShard {
  std::string name;
  // Of the whole, as files have it.
  std::vector<std::int64_t> shape;
  // One-dimensional.
  Tensor values;
  // How many come before these.
  std::int64_t begin = 0;
  // They run down the columns of a file's matrix.
  bool transposed = false;

  static TensorShard whole(std::string name, const Tensor& tensor) {
    return {std::move(name), tensor.sizes().vec(), tensor.view(-1)};
  }

  std::int64_t whole_count() const { return c10::multiply_integers(shape); }
  // From the values of all ranks in a row to the tensor of a file.
  Tensor shaped(const Tensor& all) const {
    return transposed ? all.view({shape[1], shape[0]}).t() : all.view(shape);
  }
  // Takes its part of the tensor of a file.
  void assign(const Tensor& stored) const {
    values.copy_((transposed ? stored.t() : stored).reshape(-1).narrow(0, begin, values.numel()));
  }
};
using TensorShards = std::vector<TensorShard>;

}  // namespace hone::models
