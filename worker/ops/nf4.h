// Frozen matrices in bitsandbytes' NF4: blocks of 64 values, each with a scale. Or in MXFP4, as
// gpt-oss is published: blocks of 32, each with a power of two. Or in its int8: rows of bytes, each
// with a scale.
#pragma once

#include "worker/ops/codebook.h"

namespace hone::ops {

// One module's matrix, as views of a buffer of bytes.
struct PackedRows {
  // With kNested the scales are in 8 bits too. kDense is for a module that is fused with packed
  // ones.
  enum class Format { kDense, kNf4, kNested, kMxfp4, kInt8 };

  Format format;
  std::int64_t rows;
  std::int64_t columns;
  // [blocks, bytes], two codes a byte: NF4 has the high half first, and MXFP4 the low. Or for
  // kDense, the matrix in the compute dtype; for kInt8, in int8.
  Tensor values;
  // fp32 for kNf4, and for the rows of kInt8. For kMxfp4 it is uint8: the exponents, with a bias of
  // 127.
  Tensor block_scales;
  // For kNested: the blocks' scales less their mean, which is `offset`.
  Coded nested_scales;
  Tensor offset;

  // Takes its tensors from `buffer` at `next`, which it moves on. An undefined buffer only
  // measures.
  void place(const Tensor& buffer, std::int64_t& next, at::ScalarType dtype);
  // The same in a buffer of its own, which it returns.
  Tensor place_alone(at::Device device, at::ScalarType dtype);
  // Quantises a contiguous matrix from anywhere, a piece at a time, after rounding it to `dtype`.
  // It does not make kMxfp4.
  void assign(const KernelPlan& plan, const Tensor& matrix, at::ScalarType dtype) const;
};

// Modules that read one input, above each other.
using PackedMatrix = std::vector<PackedRows>;

Tensor expand(const KernelPlan& plan, const PackedMatrix& matrix, at::ScalarType dtype);

// `count` rows from `first` on, which must be whole blocks.
Tensor expand_rows(const KernelPlan& plan, const PackedRows& part, std::int64_t first,
                   std::int64_t count, at::ScalarType dtype);

}  // namespace hone::ops
