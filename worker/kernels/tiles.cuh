// Products on the matrix units, for kernels that stage their operands in shared memory.
#pragma once

#ifdef __CUDACC__
#include <mma.h>
#endif

#include <cstdlib>
#include <type_traits>

#include "worker/kernels/device.cuh"

namespace hone::kernels {

inline constexpr int kTile = 16;

// Where a thread's eight sums of a tile lie: in pairs of neighbours, in two rows that it shares
// with three other lanes. The matrix units' instructions have had this layout since Turing. wmma
// does not promise it, so the self-test proves it on each card.
inline constexpr int kSumsOfTile = kTile * kTile / kWarp;
inline constexpr int kLanesOfRow = 4;
__device__ inline int row_of_sum(int sum) {
  return static_cast<int>(threadIdx.x % kWarp / kLanesOfRow) + sum / 2 % 2 * 8;
}
__device__ inline int column_of_sum(int sum) {
  return static_cast<int>(threadIdx.x % kLanesOfRow * 2) + sum % 2 + sum / 4 * 8;
}

// A matrix in shared memory, which starts on 32 bytes. `stride` is a multiple of kPack, and lies
// between its rows, or if it is transposed between its columns. A stride that is kPack more than a
// power of two keeps a tile's rows in different banks.
template <class T, bool kTransposed = false>
struct Staged {
  T* first;
  int stride;

  __device__ T* at(int row, int column) const {
    return first + (kTransposed ? column * stride + row : row * stride + column);
  }
  // Both are multiples of kTile.
  __device__ Staged from(int row, int column) const { return {at(row, column), stride}; }
  __device__ Staged<T, !kTransposed> transposed() const { return {first, stride}; }
};

// One warp's fp32 sums, of kRows by kColumns tiles. The whole warp must make each call, and a
// barrier must stand between `store` and any other thread's read of it.
//
// This form is plain arithmetic. It serves fp32, bf16 before Ampere, and the stand-in device.
template <class T, int kRows, int kColumns, class = void>
class Tiles {
 public:
  // The sums += a b. `depth` is a multiple of kTile.
  template <bool kA, bool kB>
  __device__ void add_product(Staged<T, kA> a, Staged<T, kB> b, int depth) {
    check(a);
    check(b);
    for (int step = 0; step < depth; ++step) {
      for_each([&](float& sum, int row, int column) {
        sum += static_cast<float>(*a.at(row, step)) * static_cast<float>(*b.at(step, column));
      });
    }
  }

  __device__ void scale(float factor) {
    for_each([&](float& sum, int, int) { sum *= factor; });
  }
  // Each sum by the one in the same place.
  __device__ void multiply(const Tiles& factors) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) sums_[i][j] *= factors.sums_[i][j];
    }
  }
  __device__ void load(Staged<float> from) {
    check(from);
    for_each([&](float& sum, int row, int column) { sum = *from.at(row, column); });
  }
  __device__ void store(Staged<float> to) {
    check(to);
    for_each([&](float& sum, int row, int column) { *to.at(row, column) = sum; });
  }
  __device__ void add(const Tiles& other) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) sums_[i][j] += other.sums_[i][j];
    }
  }

  // Calls `visit` with each two neighbouring sums of this thread, and the place of the first.
  template <class Visit>
  __device__ void for_each_pair(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kEach; i += 2) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        visit(sums_[i][j], sums_[i + 1][j], i / kSumsOfTile * kTile + row_of_sum(i % kSumsOfTile),
              j * kTile + column_of_sum(i % kSumsOfTile));
      }
    }
  }

 private:
  static constexpr int kEach = kRows * kSumsOfTile;

  // The stand-in holds a kernel to what the matrix units ask.
  template <class Matrix>
  __device__ static void check([[maybe_unused]] const Matrix& matrix) {
#ifndef __CUDACC__
    if (reinterpret_cast<std::uintptr_t>(matrix.first) % 32 != 0 || matrix.stride % kPack != 0)
      std::abort();
#endif
  }

  template <class Visit>
  __device__ void for_each(const Visit& visit) {
    for_each_pair([&](float& left, float& right, int row, int column) {
      visit(left, row, column);
      visit(right, row, column + 1);
    });
  }

  float sums_[kEach][kColumns] = {};
};

#ifdef __CUDA_ARCH__
template <class T>
inline constexpr bool kOnMatrixUnits =
    std::is_same_v<T, __half> || (__CUDA_ARCH__ >= 800 && std::is_same_v<T, __nv_bfloat16>);

template <class Fragment>
__device__ void load_operand(Fragment& to, const __half* from, int stride) {
  nvcuda::wmma::load_matrix_sync(to, from, stride);
}

// In bf16, nvcc does not tell the same instruction that it reads shared memory, and makes four
// generic loads of what is otherwise one load of a whole matrix.
template <class Side, class Order>
__device__ void load_operand(
    nvcuda::wmma::fragment<Side, kTile, kTile, kTile, __nv_bfloat16, Order>& to,
    const __nv_bfloat16* from, int stride) {
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(from));
  unsigned words[4];
#define HONE_LOAD_OPERAND(side, order)                                          \
  asm volatile("wmma.load." side ".sync.aligned." order                         \
               ".m16n16k16.shared.bf16 "                                        \
               "{%0, %1, %2, %3}, [%4], %5;"                                    \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) \
               : "r"(address), "r"(stride)                                      \
               : "memory")
  constexpr bool kIsLeft = std::is_same_v<Side, nvcuda::wmma::matrix_a>;
  constexpr bool kByRows = std::is_same_v<Order, nvcuda::wmma::row_major>;
  if constexpr (kIsLeft && kByRows) HONE_LOAD_OPERAND("a", "row");
  if constexpr (kIsLeft && !kByRows) HONE_LOAD_OPERAND("a", "col");
  if constexpr (!kIsLeft && kByRows) HONE_LOAD_OPERAND("b", "row");
  if constexpr (!kIsLeft && !kByRows) HONE_LOAD_OPERAND("b", "col");
#undef HONE_LOAD_OPERAND
  static_assert(sizeof(to.x) == sizeof(words));
  memcpy(static_cast<void*>(to.x), words, sizeof(words));
}

template <class T, int kRows, int kColumns>
class Tiles<T, kRows, kColumns, std::enable_if_t<kOnMatrixUnits<T>>> {
 public:
  __device__ Tiles() {
    for_each([](Sums& sums, int, int) { nvcuda::wmma::fill_fragment(sums, 0.0F); });
  }

  template <bool kA, bool kB>
  __device__ void add_product(Staged<T, kA> a, Staged<T, kB> b, int depth) {
    for (int step = 0; step < depth; step += kTile) {
      Operand<nvcuda::wmma::matrix_b, kB> right[kColumns];
#pragma unroll
      for (int j = 0; j < kColumns; ++j) load_operand(right[j], b.at(step, j * kTile), b.stride);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        Operand<nvcuda::wmma::matrix_a, kA> left;
        load_operand(left, a.at(i * kTile, step), a.stride);
#pragma unroll
        for (int j = 0; j < kColumns; ++j)
          nvcuda::wmma::mma_sync(sums_[i][j], left, right[j], sums_[i][j]);
      }
    }
  }

  __device__ void scale(float factor) {
    for_each([&](Sums& sums, int, int) {
      for (float& sum : sums.x) sum *= factor;
    });
  }
  // Fragments of one type lay their values out alike.
  __device__ void multiply(const Tiles& factors) {
    for_each([&](Sums& sums, int row, int column) {
#pragma unroll
      for (int i = 0; i < Sums::num_elements; ++i)
        sums.x[i] *= factors.sums_[row / kTile][column / kTile].x[i];
    });
  }
  __device__ void load(Staged<float> from) {
    for_each([&](Sums& sums, int row, int column) {
      nvcuda::wmma::load_matrix_sync(sums, from.at(row, column), from.stride,
                                     nvcuda::wmma::mem_row_major);
    });
  }
  __device__ void store(Staged<float> to) {
    for_each([&](Sums& sums, int row, int column) {
      nvcuda::wmma::store_matrix_sync(to.at(row, column), sums, to.stride,
                                      nvcuda::wmma::mem_row_major);
    });
  }
  __device__ void add(const Tiles& other) {
    for_each([&](Sums& sums, int row, int column) {
#pragma unroll
      for (int i = 0; i < kSumsOfTile; ++i)
        sums.x[i] += other.sums_[row / kTile][column / kTile].x[i];
    });
  }

  template <class Visit>
  __device__ void for_each_pair(const Visit& visit) {
    static_assert(Sums::num_elements == kSumsOfTile);
    for_each([&](Sums& sums, int row, int column) {
#pragma unroll
      for (int i = 0; i < kSumsOfTile; i += 2)
        visit(sums.x[i], sums.x[i + 1], row + row_of_sum(i), column + column_of_sum(i));
    });
  }

 private:
  using Sums = nvcuda::wmma::fragment<nvcuda::wmma::accumulator, kTile, kTile, kTile, float>;
  template <class Side, bool kTransposed>
  using Operand = nvcuda::wmma::fragment<
      Side, kTile, kTile, kTile, T,
      std::conditional_t<kTransposed, nvcuda::wmma::col_major, nvcuda::wmma::row_major>>;

  template <class Visit>
  __device__ void for_each(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) visit(sums_[i][j], i * kTile, j * kTile);
    }
  }

  Sums sums_[kRows][kColumns];
};
#endif

}  // namespace hone::kernels
