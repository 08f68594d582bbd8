// The kernels that expand weights of 4 bits. kernels.h has their rules.
#pragma once

#include "worker/kernels/kernels.h"

namespace hone::kernels {

// out = table[code] * scale, for a multiple of kNf4Block values. The high half of a byte comes
// first.
struct Nf4Expand {
  Element element;
  std::int64_t count;
  // Of the codes and scales. It goes to the start of `out`.
  std::int64_t first_block;
  const std::uint8_t* codes;
  const float* table;  // [16]
  // A block's own, or with `scale_codes` one for each group of blocks: the scale is then
  // scale_table[its code] * that + *offset.
  const float* scales;
  const std::uint8_t* scale_codes;  // May be null.
  const float* scale_table;
  const float* offset;
  void* out;
};

// A code of MXFP4 is a float with a sign, two bits of exponent and one of mantissa.
inline constexpr int kMxfp4Block = 32;

// out = code * 2^(its block's exponent - 127), for whole blocks. The low half of a byte comes
// first.
struct Mxfp4Expand {
  Element element;
  std::int64_t count;
  const std::uint8_t* codes;
  const std::uint8_t* exponents;
  void* out;
};

#if HONE_CUDA
void launch(const Nf4Expand& args, Stream stream);
void launch(const Mxfp4Expand& args, Stream stream);
#endif

}  // namespace hone::kernels
