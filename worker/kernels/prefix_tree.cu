// Adds up the gradients that the sequences of a tree have for one token. The sequences that have it
// follow each other, so a thread walks them in order and in fp32, where ATen's index_add would add
// atomically, in any order and in half precision.
#include "worker/kernels/device.cuh"
#include "worker/kernels/prefix_tree.h"

namespace hone::kernels {
namespace {

// A thread for a pack.
template <class T>
__global__ void __launch_bounds__(kThreads) sum_over_paths(SumOverPaths args) {
  const Index offset = thread_index() * kPack;
  const Index token = offset / args.width;
  if (token >= args.tokens) return;
  const int column = offset - token * args.width;
  const int first = read(args.owners + token);
  const int end = first + read(args.readers + token);
  const int position = read(args.own_places + token) - read(args.path_bounds + first);
  Values<> sum{};
#pragma unroll 4
  for (int sequence = first; sequence < end; ++sequence) {
    const Index place = read(args.path_bounds + sequence) + position;
    const Values<> term = load<T>(args.along_paths, place * args.width + column);
    for (int i = 0; i < kPack; ++i) sum[i] += term[i];
  }
  store<T>(args.sums, offset, sum);
}

}  // namespace

void launch(const SumOverPaths& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    start(sum_over_paths<decltype(value)>, blocks_for(args.tokens * args.width / kPack), kThreads,
          stream, args);
  });
}

}  // namespace hone::kernels
