// Matrices that a whole block of kThreads moves and multiplies. Barriers are the caller's.
#pragma once

#include "worker/kernels/tiles.cuh"

namespace hone::kernels {

// Room for a matrix in shared memory.
template <class T, int kRows, int kColumns>
struct alignas(32) SharedMatrix {
  T values[kRows][kColumns + kPack];

  __device__ Staged<T> operator*() { return {&values[0][0], kColumns + kPack}; }
};

// Some rows of a matrix in device memory.
template <class T>
struct StoredRows {
  T* first;
  Index stride;
  int count;
};

// A matrix on its way between device memory and shared memory, in the threads' registers. Work
// between `fetch` and `put` hides the wait for it.
template <class T, int kRows, int kColumns>
class BlockCopy {
 public:
  // The rows that `from` lacks are zeros.
  __device__ void fetch(StoredRows<const T> from) {
    for_each([&](int i, int row, int column) {
      words_[i] = Words{};
      if (row < from.count)
        words_[i] = read(reinterpret_cast<const Words*>(from.first + row * from.stride + column));
    });
  }
  __device__ void put(Staged<T> to) const {
    for_each([&](int i, int row, int column) {
      if (kFillsBlock || row < kRows) *reinterpret_cast<Words*>(to.at(row, column)) = words_[i];
    });
  }
  __device__ static void send(Staged<T> from, StoredRows<T> to) {
    for_each([&](int, int row, int column) {
      if (row < to.count) {
        write(reinterpret_cast<Words*>(to.first + row * to.stride + column),
              Words(*reinterpret_cast<const Words*>(from.at(row, column))));
      }
    });
  }

 private:
  using Words = Stored<std::uint32_t, 4>;
  static constexpr int kValues = sizeof(Words) / sizeof(T);
  static constexpr unsigned kAcross = kColumns / kValues;
  static constexpr int kEach = (kRows * kAcross + kThreads - 1) / kThreads;
  static constexpr bool kFillsBlock = kRows * kAcross % kThreads == 0;

  template <class Visit>
  __device__ static void for_each(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      visit(i, i * (kThreads / kAcross) + threadIdx.x / kAcross, threadIdx.x % kAcross * kValues);
  }

  Words words_[kEach];
};

// Calls `visit` with the row and the first column of each of this thread's packs of a matrix.
template <int kRows, int kColumns, class Visit>
__device__ void for_each_pack(const Visit& visit) {
  constexpr unsigned kAcross = kColumns / kPack;
  for (unsigned pack = threadIdx.x; pack < kRows * kAcross; pack += kThreads)
    visit(pack / kAcross, pack % kAcross * kPack);
}

// N neighbours in shared memory.
template <int N, class T>
__device__ Values<N> get_values(const T* from) {
  const auto stored = *reinterpret_cast<const Stored<T, N>*>(from);
  Values<N> values;
  for (int i = 0; i < N; ++i) values[i] = static_cast<float>(stored.at[i]);
  return values;
}

template <int N, class T>
__device__ void put_values(T* to, const Values<N>& values, float factor = 1) {
  Stored<T, N> stored;
  for (int i = 0; i < N; ++i) stored.at[i] = static_cast<T>(values[i] * factor);
  *reinterpret_cast<Stored<T, N>*>(to) = stored;
}

// fp32 sums, divided among the block's warps. Of a small matrix some warps have no share.
template <class T, int kRows, int kColumns>
class BlockSums {
  static constexpr int kWarps = kThreads / kWarp;
  static constexpr int kDown = std::min(kRows / kTile, kWarps);

 public:
  // The warps that share a row.
  static constexpr int kAcross = std::min(kColumns / kTile, kWarps / kDown);

  template <bool kA, bool kB>
  __device__ void add_product(Staged<T, kA> a, Staged<T, kB> b, int depth) {
    if (has_share()) tiles_.add_product(a.from(first_row(), 0), b.from(0, first_column()), depth);
  }
  __device__ void add(const BlockSums& other) { tiles_.add(other.tiles_); }
  __device__ void scale(float factor) { tiles_.scale(factor); }

  // Calls `visit` with two neighbouring sums, which it may change, and the place of the first.
  template <class Visit>
  __device__ void for_each_pair(const Visit& visit) {
    if (!has_share()) return;
    tiles_.for_each_pair([&](float& left, float& right, int row, int column) {
      Values<2> pair{{left, right}};
      visit(pair, first_row() + row, first_column() + column);
      left = pair[0];
      right = pair[1];
    });
  }

  template <class Factor>
  __device__ void scale_rows(const Factor& factor_of) {
    for_each_pair([&](Values<2>& pair, int row, int) {
      pair[0] *= factor_of(row);
      pair[1] *= factor_of(row);
    });
  }

  __device__ void put(Staged<T> to) {
    for_each_pair(
        [&](Values<2>& pair, int row, int column) { put_values(to.at(row, column), pair); });
  }

  // Each row's dot product with that of `other`, in parts that are still to be summed.
  __device__ void put_row_dots(Staged<T> other, float (&parts)[kRows][kAcross]) {
    static_assert(kOwnRows == kTile);
    if (!has_share()) return;
    float upper = 0;
    float lower = 0;
    for_each_pair([&](Values<2>& pair, int row, int column) {
      const Values<2> others = get_values<2>(other.at(row, column));
      const float term = pair[0] * others[0] + pair[1] * others[1];
      upper += row % kTile < kTile / 2 ? term : 0;
      lower += row % kTile < kTile / 2 ? 0 : term;
    });
    upper = reduce_lanes(upper, 1, kLanesOfRow);
    lower = reduce_lanes(lower, 1, kLanesOfRow);
    if (threadIdx.x % kLanesOfRow != 0) return;
    const int row = first_row() + threadIdx.x % kWarp / kLanesOfRow;
    parts[row][warp() / kDown] = upper;
    parts[row + kTile / 2][warp() / kDown] = lower;
  }

 private:
  static constexpr int kOwnRows = kRows / kDown;
  static constexpr int kOwnColumns = kColumns / kAcross;

  __device__ static unsigned warp() { return threadIdx.x / kWarp; }
  __device__ static bool has_share() {
    return kDown * kAcross == kWarps || warp() < kDown * kAcross;
  }
  __device__ static int first_row() { return warp() % kDown * kOwnRows; }
  __device__ static int first_column() { return warp() / kDown * kOwnColumns; }

  Tiles<T, kOwnRows / kTile, kOwnColumns / kTile> tiles_;
};

}  // namespace hone::kernels
