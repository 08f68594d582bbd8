// All the experts' products in one launch. A block makes one square of one group's result, and
// learns which from the bounds on the device. LoRA's term and the bias join the weight's own sums,
// so the result is written and rounded once.
#include "worker/kernels/grouped_product.h"
#include "worker/kernels/tiles.cuh"

namespace hone::kernels {
namespace {

// The square's side, and the part of it that each of the block's warps has.
constexpr int kSide = 128;
constexpr int kWarpRows = 64;
constexpr int kWarpColumns = 32;
constexpr int kWarpsAcross = kSide / kWarpColumns;
static_assert(kSide / kWarpRows * kWarpsAcross * kWarp == kThreads);

// The depth that is staged at a time.
template <class T>
constexpr int kStep = 64 / sizeof(T);
// The room for one operand's step. There are two of each, so that one barrier a step is enough.
template <class T>
constexpr int kPanelValues = kSide * (kStep<T> + kPack);
template <class T>
constexpr int kSquareBytes = 4 * kPanelValues<T> * sizeof(T);

// The squares of so many runs of rows are made together, and share the matrices' columns in the
// cache.
constexpr int kBand = 8;

__host__ __device__ int squares_in(int length) { return (length + kSide - 1) / kSide; }

// One operand of a square: `side` by `depth` values from `first` on. With kDeep a line of memory
// runs along the depth, and otherwise along the side. A step goes through registers to shared
// memory, and what lies past either end becomes zeros.
template <class T, bool kDeep>
class Panel {
 public:
  __device__ Panel(const void* base, Index first, int stride, int side, int depth)
      : base_(static_cast<const T*>(base)),
        next_(first + Index{own_line()} * stride + own_column()),
        stride_(stride),
        lines_left_((kDeep ? side : depth) - own_line()),
        columns_left_((kDeep ? depth : side) - own_column()) {}

  // Reads this thread's packs of the next step.
  __device__ void fetch() {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const bool is_inside = i * kLinesApart < lines_left_ && columns_left_ > 0;
      const Index offset = next_ + i * kLinesApart * stride_;
      packs_[i] = is_inside ? read(reinterpret_cast<const Words*>(base_ + offset)) : Words{};
    }
    next_ += kDeep ? kStep<T> : kStep<T> * stride_;
    (kDeep ? columns_left_ : lines_left_) -= kStep<T>;
  }

  // Returns that step as [side, depth].
  __device__ Staged<T, !kDeep> stage(T* room) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      T* const line = room + (own_line() + i * kLinesApart) * (kLine + kPack);
      *reinterpret_cast<Words*>(line + own_column()) = packs_[i];
    }
    return {room, kLine + kPack};
  }

 private:
  using Words = Stored<std::uint32_t, kPack * sizeof(T) / 4>;
  static constexpr int kLine = kDeep ? kStep<T> : kSide;
  static constexpr int kPacks = kSide * kStep<T> / kPack / kThreads;
  static constexpr int kLinesApart = kThreads * kPack / kLine;

  __device__ static int own_line() { return threadIdx.x * kPack / kLine; }
  __device__ static int own_column() { return threadIdx.x * kPack % kLine; }

  const T* base_;
  Index next_;
  int stride_;
  int lines_left_;
  int columns_left_;
  Words packs_[kPacks];
};

// A block's sums. The whole block must make each call.
template <class T>
class Square {
 public:
  // Of a result that has so many rows and columns from this square's corner on.
  __device__ Square(int rows, int columns) : rows_(rows), columns_(columns) {}

  // The sums += a bᵀ.
  template <bool kA, bool kB>
  __device__ void add_product(Panel<T, kA> a, Panel<T, kB> b, int depth) {
    const bool has_work = row() < rows_ && column() < columns_;
    a.fetch();
    b.fetch();
#pragma unroll 1
    for (int step = 0; step * kStep<T> < depth; ++step) {
      T* const room = static_cast<T*>(shared_memory()) + step % 2 * 2 * kPanelValues<T>;
      const auto left = a.stage(room);
      const auto right = b.stage(room + kPanelValues<T>);
      __syncthreads();
      // The next step arrives while this one is multiplied.
      a.fetch();
      b.fetch();
      if (has_work)
        sums_.add_product(left.from(row(), 0), right.from(column(), 0).transposed(), kStep<T>);
    }
    __syncthreads();
  }

  // Calls `put` with the row, the column and the sums of each pack that starts within the result.
  template <class Put>
  __device__ void finish(const Put& put) {
    const Staged<float> staged{static_cast<float*>(shared_memory()), kSide + kPack};
    static_assert(kWarpRows * (kSide + kPack) * sizeof(float) <= kSquareBytes<T>);
    for (int first = 0; first < kSide && first < rows_; first += kWarpRows) {
      if (row() == first) sums_.store(staged.from(0, column()));
      __syncthreads();
      for (unsigned place = threadIdx.x * kPack; place < kWarpRows * kSide;
           place += kThreads * kPack) {
        const int line = place / kSide;
        const int at = place % kSide;
        if (first + line >= rows_ || at >= columns_) continue;
        const auto sums = *reinterpret_cast<const Stored<float, kPack>*>(staged.at(line, at));
        Values<> values;
        for (int i = 0; i < kPack; ++i) values[i] = sums.at[i];
        put(first + line, at, values);
      }
      __syncthreads();
    }
  }

 private:
  // This warp's place. The columns are staggered so that the warps of a thin result, such as
  // LoRA's, fall on different matrix units.
  __device__ static int row() { return threadIdx.x / kWarp / kWarpsAcross * kWarpRows; }
  __device__ static int column() {
    return (threadIdx.x / kWarp + row() / kWarpRows) % kWarpsAcross * kWarpColumns;
  }

  int rows_;
  int columns_;
  Tiles<T, kWarpRows / kTile, kWarpColumns / kTile> sums_;
};

// Each run of up to kSide rows has a slot. A group's slots start at its first row / kSide + its
// number, which leaves it enough whatever the bounds, and needs no sum over the groups before it.
__device__ int first_slot(const Groups& args, int group) {
  return read(args.bounds + group) / kSide + group;
}

__device__ int group_of(const Groups& args, int slot) {
  int low = 0;
  for (int high = args.groups; high - low > 1;) {
    const int middle = (low + high) / 2;
    (first_slot(args, middle) <= slot ? low : high) = middle;
  }
  return low;
}

// Two blocks of half precision share a multiprocessor, so that each works while the other waits.
template <class T>
constexpr int kSquaresAtOnce = sizeof(T) == 2 ? 2 : 1;

template <class T>
__global__ void __launch_bounds__(kThreads, kSquaresAtOnce<T>)
    grouped_product(GroupedProduct args) {
  const int across = squares_in(args.width);
  const int slot = blockIdx.x / (kBand * across) * kBand + blockIdx.x % kBand;
  const int group = group_of(args, slot);
  const int first_row = read(args.bounds + group) + (slot - first_slot(args, group)) * kSide;
  const int rows = read(args.bounds + group + 1) - first_row;
  if (rows <= 0) return;
  const int first_column = blockIdx.x / kBand % across * kSide;
  const int columns = args.width - first_column;

  Square<T> square(rows, columns);
#pragma unroll 1
  for (int number = 0; number < 2; ++number) {
    const GroupedProduct::Term term = number == 0 ? args.first : args.second;
    const int depth = term.x.width;
    if (depth == 0) break;
    const Panel<T, true> x(term.x.values, Index{first_row} * term.x.stride, term.x.stride, rows,
                           depth);
    const Index matrix = Index{group} * depth * args.width;
    if (term.transposed) {
      square.add_product(x,
                         Panel<T, true>(term.matrices, matrix + Index{first_column} * depth, depth,
                                        columns, depth),
                         depth);
    } else {
      square.add_product(
          x, Panel<T, false>(term.matrices, matrix + first_column, args.width, columns, depth),
          depth);
    }
  }

  const Index stride = (args.width + kPack - 1) / kPack * kPack;
#if __CUDA_ARCH__ >= 1200
  // Only there does keeping it throughout the products take one register too many.
  const int top = read(args.bounds + group + 1) - rows;
#else
  const int top = first_row;
#endif
  square.finish([&](int row, int column, Values<> values) {
    const Index to = (top + row) * stride + first_column + column;
    const Values<> bias =
        args.bias ? load<T>(args.bias, group * stride + first_column + column) : Values<>{};
    const Values<> before = args.adds ? load<T>(args.out, to) : Values<>{};
    for (int i = 0; i < kPack; ++i) values[i] = values[i] * args.scale + bias[i] + before[i];
    store<T>(args.out, to, values);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, kSquaresAtOnce<T>)
    grouped_gradient(GroupedGradient args) {
  const int down = squares_in(args.a.width);
  const int across = squares_in(args.b.width);
  const int group = blockIdx.x / (down * across);
  const int begin = read(args.bounds + group);
  const int depth = read(args.bounds + group + 1) - begin;
  if (depth == 0) return;
  const int first_row = blockIdx.x / across % down * kSide;
  const int first_column = blockIdx.x % across * kSide;
  const auto panel = [&](const GroupedRows& rows, int first) {
    return Panel<T, false>(rows.values, Index{begin} * rows.stride + first, rows.stride,
                           rows.width - first, depth);
  };

  Square<T> square(args.a.width - first_row, args.b.width - first_column);
  square.add_product(panel(args.a, first_row), panel(args.b, first_column), depth);
  square.finish([&](int row, int column, Values<> values) {
    const Index line = Index{group} * args.a.width + first_row + row;
    const Index to = line * args.b.width + first_column + column;
    const Values<> before = load<float>(args.sums, to);
    for (int i = 0; i < kPack; ++i) values[i] += before[i];
    store<float>(args.sums, to, values);
  });
}

}  // namespace

void launch(const GroupedProduct& args, Stream stream) {
  const Index slots = blocks_for(args.rows / kSide + args.groups, kBand) * kBand;
  with_type(args.element, [&](auto value) {
    using T = decltype(value);
    start(grouped_product<T>, slots * squares_in(args.width), kThreads, stream, args,
          kSquareBytes<T>);
  });
}

void launch(const GroupedGradient& args, Stream stream) {
  const Index blocks = Index{args.groups} * squares_in(args.a.width) * squares_in(args.b.width);
  with_type(args.element, [&](auto value) {
    using T = decltype(value);
    start(grouped_gradient<T>, blocks, kThreads, stream, args, kSquareBytes<T>);
  });
}

}  // namespace hone::kernels
