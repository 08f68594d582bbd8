// From a matrix to FP8. Hopper's FP8 products want both operands contiguous along the summed
// dimension, and the backward pass sums along the other one, so one read of a tile gives the matrix
// and its transpose.
#include <cuda_fp8.h>

#include "worker/kernels/device.cuh"

namespace hone::kernels {
namespace {

// A block takes a square of this side, and a thread kFp8Pack of one row, and then of one column.
constexpr int kTile = 64;
constexpr int kThreadsPerLine = kTile / kFp8Pack;
static_assert(kTile * kThreadsPerLine == kThreads);

using Bytes = Stored<std::uint8_t, kFp8Pack>;

template <class T>
__global__ void __launch_bounds__(kThreads) find_maxima(Fp8Scale args) {
  float largest = 0;
  for (Index at = thread_index() * kPack; at < args.count;
       at += Index{gridDim.x} * kThreads * kPack) {
    const Values<> values = load<T>(args.x, at);
    for (int i = 0; i < kPack; ++i) largest = fmaxf(largest, fabsf(values[i]));
  }
  largest = reduce_block(largest, Max());
  if (threadIdx.x == 0) write(args.parts + blockIdx.x, largest);
}

__global__ void __launch_bounds__(kThreads) choose_scale(Fp8Scale args) {
  float largest = 0;
  for (int part = threadIdx.x; part < args.blocks; part += kThreads)
    largest = fmaxf(largest, read(args.parts + part));
  largest = reduce_block(largest, Max());
  if (threadIdx.x != 0) return;
  int exponent = 0;
  if (frexpf(largest, &exponent) > kFp8TopMantissa) ++exponent;
  exponent -= kFp8TopExponent;
  // The cast saturates, and would hide an overflow that must skip the step.
  const float scale = ldexpf(1, exponent > kFp8LeastExponent ? exponent : kFp8LeastExponent);
  write(args.scale, largest == INFINITY ? NAN : scale);
}

template <class T>
__global__ void __launch_bounds__(kThreads) cast(Fp8Cast args) {
  // Four bytes more to a row spread a column over the banks.
  __shared__ Stored<std::uint8_t, 4> tile[kTile][kTile / 4 + 1];
  const int tiles_across = (args.width + kTile - 1) / kTile;
  const Index first_row = Index{blockIdx.x / tiles_across} * kTile;
  const int first_column = blockIdx.x % tiles_across * kTile;
  const int line = threadIdx.x / kThreadsPerLine;
  const int along = threadIdx.x % kThreadsPerLine * kFp8Pack;

  Bytes bytes{};
  if (first_row + line < args.rows && first_column + along < args.width) {
    const Index offset = (first_row + line) * args.width + first_column + along;
    const Values<kFp8Pack> values = load<T, kFp8Pack>(args.x, offset);
    const float inverse = 1 / read(args.scale);
    for (int i = 0; i < kFp8Pack; i += 2) {
      const unsigned pair = __nv_cvt_float2_to_fp8x2({values[i] * inverse, values[i + 1] * inverse},
                                                     __NV_SATFINITE, __NV_E4M3);
      bytes.at[i] = pair & 0xff;
      bytes.at[i + 1] = pair >> 8;
    }
    if (args.straight) write(static_cast<Bytes*>(args.straight) + offset / kFp8Pack, bytes);
  }
  if (!args.transposed) return;

  for (int i = 0; i < kFp8Pack; i += 4) {
    tile[line][(along + i) / 4] = {
        {bytes.at[i], bytes.at[i + 1], bytes.at[i + 2], bytes.at[i + 3]}};
  }
  __syncthreads();
  if (first_column + line >= args.width || first_row + along >= args.rows) return;
  for (int i = 0; i < kFp8Pack; ++i) bytes.at[i] = tile[along + i][line / 4].at[line % 4];
  const Index packs_in_a_line = (args.rows + kFp8Pack - 1) / kFp8Pack;
  const Index pack = (first_column + line) * packs_in_a_line + (first_row + along) / kFp8Pack;
  write(static_cast<Bytes*>(args.transposed) + pack, bytes);
}

}  // namespace

void launch(const Fp8Scale& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    if (args.x) start(find_maxima<decltype(value)>, args.blocks, kThreads, stream, args);
  });
  start(choose_scale, 1, kThreads, stream, args);
}

void launch(const Fp8Cast& args, Stream stream) {
  const Index tiles = blocks_for(args.rows, kTile) * blocks_for(args.width, kTile);
  with_type(args.element,
            [&](auto value) { start(cast<decltype(value)>, tiles, kThreads, stream, args); });
}

}  // namespace hone::kernels
