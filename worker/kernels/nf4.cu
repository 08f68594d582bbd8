// From 4 bits to the compute dtype, with the scales' own decoding fused in. The product follows on
// its own: at training's thousands of tokens it is far the larger cost, and reads each weight many
// times.
#include "worker/kernels/device.cuh"
#include "worker/kernels/nf4.h"

namespace hone::kernels {
namespace {

// So many packs a thread spread the cost of filling the table.
constexpr int kRounds = 4;

struct Nf4 {
  using Args = Nf4Expand;
  static constexpr int kBlock = kNf4Block;
  static constexpr bool kHighFirst = true;

  __device__ static Index first_block(const Args& args) { return args.first_block; }
  __device__ static float value_of(const Args& args, unsigned code) {
    return read(args.table + code);
  }
  __device__ static float scale_of(const Args& args, Index block) {
    if (!args.scale_codes) return read(args.scales + block);
    // Rounded twice, as bitsandbytes does.
    const float code = read(args.scale_table + read(args.scale_codes + block));
    return __fmul_rn(code, read(args.scales + block / kCodeGroup)) + read(args.offset);
  }
};

struct Mxfp4 {
  using Args = Mxfp4Expand;
  static constexpr int kBlock = kMxfp4Block;
  static constexpr bool kHighFirst = false;

  __device__ static Index first_block(const Args& /*args*/) { return 0; }
  __device__ static float value_of(const Args& /*args*/, unsigned code) {
    const unsigned exponent = code >> 1 & 3;
    const unsigned halves = exponent == 0 ? code & 1 : (2 + (code & 1)) << (exponent - 1);
    return static_cast<float>(halves) * (code < 8 ? 0.5F : -0.5F);
  }
  __device__ static float scale_of(const Args& args, Index block) {
    const std::uint32_t bits = std::uint32_t{read(args.exponents + block)} << 23;
    float scale;
    memcpy(&scale, &bits, sizeof(scale));
    return bits == 0 ? 0x1p-127F : scale;
  }
};

template <class T, class Format>
__global__ void __launch_bounds__(kThreads) expand(typename Format::Args args) {
  __shared__ float table[16];
  if (threadIdx.x < 16) table[threadIdx.x] = Format::value_of(args, threadIdx.x);
  __syncthreads();
  for (int round = 0; round < kRounds; ++round) {
    const Index offset = ((Index{blockIdx.x} * kRounds + round) * kThreads + threadIdx.x) * kPack;
    if (offset >= args.count) return;
    const Index from = Format::first_block(args) * Format::kBlock + offset;
    const auto pairs =
        read(reinterpret_cast<const Stored<std::uint8_t, kPack / 2>*>(args.codes + from / 2));
    const float scale = Format::scale_of(args, from / Format::kBlock);
    Values<> values;
    for (int i = 0; i < kPack; ++i)
      values[i] =
          table[pairs.at[i / 2] >> ((i % 2 == 0) == Format::kHighFirst ? 4 : 0) & 15] * scale;
    store<T>(args.out, offset, values);
  }
}

template <class Format>
void start_expanding(const typename Format::Args& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    start(expand<decltype(value), Format>, blocks_for(args.count / kPack, kThreads * kRounds),
          kThreads, stream, args);
  });
}

}  // namespace

void launch(const Nf4Expand& args, Stream stream) { start_expanding<Nf4>(args, stream); }
void launch(const Mxfp4Expand& args, Stream stream) { start_expanding<Mxfp4>(args, stream); }

}  // namespace hone::kernels
