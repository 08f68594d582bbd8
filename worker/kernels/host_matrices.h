// Small fp32 matrices and their products, for the CPU's kernels and under the rules of lanes.h.
#pragma once

#include "worker/kernels/lanes.h"

namespace hone::kernels::host {

// A tile of a product, which fills half of the vector registers.
inline constexpr int kTileRows = 4;
inline constexpr int kTileColumns = 2 * kPack;

static inline Index round_up(Index count) {
  return (count + kTileColumns - 1) / kTileColumns * kTileColumns;
}
static inline Index least(Index a, Index b) { return a < b ? a : b; }
static inline Index most(Index a, Index b) { return a > b ? a : b; }

// An operand of a product, with the steps from one row and from one column to the next.
struct View {
  float* first;
  Index row_step;
  Index column_step = 1;

  float* at(Index row, Index column) const { return first + row * row_step + column * column_step; }
  View from(Index row, Index column) const { return {at(row, column), row_step, column_step}; }
  View transposed() const { return {first, column_step, row_step}; }
};

// Zeros, in whole tiles. A row's length is no power of two, which would crowd a few cache lines.
class Matrix : public View {
 public:
  Matrix(Index rows, Index columns)
      : View{nullptr, round_up(columns) + (columns > 128 ? kTileColumns : 0)} {
    first = new float[round_up(rows) * row_step]();
  }
  Matrix(const Matrix&) = delete;
  Matrix& operator=(const Matrix&) = delete;
  ~Matrix() { delete[] first; }
};

struct Extent {
  Index rows;
  Index columns;
  Index depth;
};

// c = a b, or c += a b, for whole tiles. The rows of b and c are contiguous.
template <bool kAdds>
[[gnu::noinline]] static void multiply(View c, View a, View b, Extent extent) {
  for (Index column = 0; column < extent.columns; column += kTileColumns) {
    for (Index row = 0; row < extent.rows; row += kTileRows) {
      Lanes left[kTileRows] = {};
      Lanes right[kTileRows] = {};
      const float* factors = a.at(row, 0);
      const float* line = b.at(0, column);
      for (Index step = 0; step < extent.depth;
           ++step, factors += a.column_step, line += b.row_step) {
#pragma GCC unroll 4
        for (int i = 0; i < kTileRows; ++i) {
          left[i] += factors[i * a.row_step] * load<float>(line, 0);
          right[i] += factors[i * a.row_step] * load<float>(line, kPack);
        }
      }
#pragma GCC unroll 4
      for (int i = 0; i < kTileRows; ++i) {
        float* out = c.at(row + i, column);
        store<float>(out, 0, kAdds ? left[i] + load<float>(out, 0) : left[i]);
        store<float>(out, kPack, kAdds ? right[i] + load<float>(out, kPack) : right[i]);
      }
    }
  }
}

// 8 by 8 values, by three rounds that each interleave the first half of the rows with the second.
static inline void transpose_square(View to, View from) {
  Lanes rows[kPack];
#pragma GCC unroll 8
  for (int i = 0; i < kPack; ++i) rows[i] = load<float>(from.at(i, 0), 0);
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
    Lanes mixed[kPack];
#pragma GCC unroll 4
    for (int i = 0; i < kPack / 2; ++i) {
      mixed[2 * i] = __builtin_shufflevector(rows[i], rows[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      mixed[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kPack; ++i) rows[i] = mixed[i];
  }
#pragma GCC unroll 8
  for (int i = 0; i < kPack; ++i) store<float>(to.at(i, 0), 0, rows[i]);
}

// `from` has these rows and columns, which count as whole packs.
static inline void transpose(View to, View from, Index rows, Index columns) {
  for (Index row = 0; row < rows; row += kPack) {
    for (Index column = 0; column < columns; column += kPack)
      transpose_square(to.from(column, row), from.from(row, column));
  }
}

}  // namespace hone::kernels::host
