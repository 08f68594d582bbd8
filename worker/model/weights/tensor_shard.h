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
  // They run down the columns of a file's matrices.
  bool transposed = false;

  static TensorShard whole(std::string name, const Tensor& tensor) {
    return {std::move(name), tensor.sizes().vec(), tensor.view(-1)};
  }

  std::int64_t whole_count() const { return c10::multiply_integers(shape); }
  // Of the whole, in the order of its values.
  std::vector<std::int64_t> own_shape() const {
    std::vector<std::int64_t> sizes = shape;
    if (transposed) std::swap(sizes.back(), sizes[sizes.size() - 2]);
    return sizes;
  }
  // The part of it that lies in another tensor, which is the whole's values from `first` on.
  TensorShard within(std::string other, std::vector<std::int64_t> other_shape,
                     std::int64_t first) const {
    TensorShard part{std::move(other), std::move(other_shape)};
    const auto place = [&](std::int64_t index) {
      return std::clamp<std::int64_t>(index - begin, 0, values.numel());
    };
    part.values = values.slice(0, place(first), place(first + part.whole_count()));
    if (part.values.numel() > 0) part.begin = begin + place(first) - first;
    return part;
  }
  // From the values of all ranks in a row to the tensor of a file.
  Tensor shaped(const Tensor& all) const {
    return transposed ? all.view(own_shape()).mT() : all.view(shape);
  }
  // Takes its part of the tensor of a file.
  void assign(const Tensor& stored) const {
    values.copy_((transposed ? stored.mT() : stored).reshape(-1).narrow(0, begin, values.numel()));
  }
};
using TensorShards = std::vector<TensorShard>;

}  // namespace hone::models
