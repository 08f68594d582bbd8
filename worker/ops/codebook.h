// bitsandbytes' codes: a value is the nearest entry of a table, times the largest of its group.
#pragma once

#include "worker/ops/autograd.h"

namespace hone::ops {

struct Coded {
  // uint8, [groups, values in a group]
  Tensor codes;
  // fp32, [groups]
  Tensor scales;

  // Zeros, in whole groups of 256.
  static Coded zeros(std::int64_t count, at::Device device);
  Coded slice(std::int64_t begin, std::int64_t end) const {
    return {codes.slice(0, begin, end), scales.slice(0, begin, end)};
  }
  void assign(const Coded& other) const {
    codes.copy_(other.codes);
    scales.copy_(other.scales);
  }
};

class Codebook {
 public:
  // NF4's 16 quantiles of a normal distribution, or 256 values that are finer towards 0.
  enum class Kind { kNf4, kSigned, kUnsigned };
  // It lasts as long as the process.
  static const Codebook& of(Kind kind, at::Device device);

  // Ascending, in fp32.
  const Tensor& values() const { return values_; }
  // Each row of the fp32 matrix is a group.
  Coded encode(const Tensor& groups) const;
  Tensor decode(const Coded& coded) const;

 private:
  Codebook(const Tensor& values, at::Device device);

  Tensor values_;
  // Halfway from each value to the next.
  Tensor bounds_;
  // By the high 16 bits of a float, the code of the least with those bits. At most one bound lies
  // among them.
  Tensor first_guesses_;
};

}  // namespace hone::ops
