// From NF4 to the compute dtype, with the scales' own decoding fused in. cuBLAS then multiplies: at
// training's thousands of tokens the product is far the larger cost, and reads each weight many
// times.
#include "worker/kernels/device.cuh"

namespace hone::kernels {
namespace {

// So many packs a thread spread the cost of filling the table.
constexpr int kRounds = 4;

__device__ float scale_of(const Nf4Expand& args, Index block) {
  if (!args.scale_codes) return read(args.scales + block);
  // Rounded twice, as bitsandbytes does.
  const float code = read(args.scale_table + read(args.scale_codes + block));
  return __fmul_rn(code, read(args.scales + block / kCodeGroup)) + read(args.offset);
}

template <class T>
__global__ void __launch_bounds__(kThreads) expand(Nf4Expand args) {
  __shared__ float table[16];
  if (threadIdx.x < 16) table[threadIdx.x] = read(args.table + threadIdx.x);
  __syncthreads();
  for (int round = 0; round < kRounds; ++round) {
    const Index offset = ((Index{blockIdx.x} * kRounds + round) * kThreads + threadIdx.x) * kPack;
    if (offset >= args.count) return;
    const auto pairs =
        read(reinterpret_cast<const Stored<std::uint8_t, kPack / 2>*>(args.codes + offset / 2));
    const float scale = scale_of(args, offset / kNf4Block);
    Values<> values;
    for (int i = 0; i < kPack; ++i)
      values[i] = table[pairs.at[i / 2] >> (i % 2 == 0 ? 4 : 0) & 15] * scale;
    store<T>(args.out, offset, values);
  }
}

}  // namespace

void launch(const Nf4Expand& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    start(expand<decltype(value)>, blocks_for(args.count / kPack, kThreads * kRounds), kThreads,
          stream, args);
  });
}

}  // namespace hone::kernels
