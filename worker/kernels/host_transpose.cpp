// ATen transposes on one thread, and adds a transpose with a miss of the cache for each value.
#include "worker/kernels/host_transpose.h"

#include "worker/kernels/lanes.h"

namespace hone::kernels::host {
namespace {

constexpr int kSide = Transpose::kSide;

// Calls `visit` with the start of each pack of a run, and how many of its lanes are in it.
template <class Visit>
void along(int length, const Visit& visit) {
  int at = 0;
  for (; at + kPack <= length; at += kPack) visit(at, kPack);
  if (at < length) visit(at, length - at);
}

// By way of a copy, since rows that lie a power of two apart would evict each other.
template <class T>
void transpose_square(const Transpose args, Index first_row, Index first_column) {
  const auto side = [](Index rest) { return static_cast<int>(rest < kSide ? rest : kSide); };
  const int rows = side(args.rows - first_row);
  const int columns = side(args.columns - first_column);
  float square[kSide][kSide];
  for (int row = 0; row < rows; ++row) {
    const Index from = (first_row + row) * args.columns + first_column;
    along(columns, [&](int at, int count) {
      store<float>(square[row], at, load<T>(args.from, from + at, count));
    });
  }
  for (int column = 0; column < columns; ++column) {
    const Index to = (first_column + column) * args.rows + first_row;
    along(rows, [&](int at, int count) {
      Lanes pack{};
#pragma GCC unroll 8
      for (int lane = 0; lane < count; ++lane) pack[lane] = square[at + lane][column];
      store<T>(args.to, to + at, args.adds ? pack + load<T>(args.to, to + at, count) : pack, count);
    });
  }
}

}  // namespace

void run(const Transpose& args, Items items) {
  const Index across = (args.columns + kSide - 1) / kSide;
  for_each_item(args.element, items, [&]<class T>(T, Index item) {
    transpose_square<T>(args, item / across * kSide, item % across * kSide);
  });
}

}  // namespace hone::kernels::host
