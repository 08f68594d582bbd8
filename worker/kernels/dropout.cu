// Dropout whose mask is a hash of the token and the column. No mask is stored: the backward pass
// and a recomputation run the same kernel and get the same one.
#include "worker/kernels/device.cuh"

namespace hone::kernels {
namespace {

template <class T>
__global__ void __launch_bounds__(kThreads) dropout(Dropout args) {
  const Index offset = thread_index() * kPack;
  if (offset >= args.rows * args.width) return;
  const Index row = offset / args.width;
  const auto key = static_cast<std::uint32_t>(read(args.row_keys + row));
  const auto first = static_cast<std::uint32_t>(offset - row * args.width) + args.site;
  Values<> values = load<T>(args.x, offset);
  for (int i = 0; i < kPack; ++i) {
    const auto draw = static_cast<std::int32_t>(scramble(key ^ scramble(first + i)));
    values[i] *= draw >= args.threshold ? args.gain : 0;
  }
  if (args.adds) {
    const Values<> earlier = load<T>(args.out, offset);
    for (int i = 0; i < kPack; ++i) values[i] += earlier[i];
  }
  store<T>(args.out, offset, values);
}

}  // namespace

void launch(const Dropout& args, Stream stream) {
  const Index blocks = blocks_for(args.rows * args.width / kPack);
  with_type(args.element,
            [&](auto value) { start(dropout<decltype(value)>, blocks, kThreads, stream, args); });
}

}  // namespace hone::kernels
