// ggml's types that hold a row in blocks of few bits.
#pragma once

#include <ATen/ATen.h>

#include <cstdint>

namespace hone::exports {

// With ggml's numbers.
enum class GgufType : std::uint32_t {
  kF32 = 0,
  kF16 = 1,
  kQ5 = 6,
  kQ8 = 8,
  kQ4K = 12,
  kQ6K = 14,
  kBf16 = 30
};

struct GgufBlock {
  std::int64_t values;
  std::int64_t bytes;
};
GgufBlock block_of(GgufType type);

// The bytes of flat values that fill whole blocks. Refuses values that the type cannot hold.
at::Tensor encode(const at::Tensor& values, GgufType type, const std::string& name);

}  // namespace hone::exports
