// What the kernels share: wide accesses, reductions in a fixed order, and the launch.
//
// A kernel reaches device memory only through `read`, `write` and `raise_to`. The stand-in device
// has its own of these and of `start`, which check and count each access.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "worker/kernels/kernels.h"

namespace hone::kernels {

using Index = std::int64_t;

#ifdef __CUDACC__
// `shared_bytes` are what each block gets of `shared_memory`.
template <class Args>
void start(void (*kernel)(Args), Index blocks, int threads, Stream stream, const Args& args,
           int shared_bytes = 0) {
  // A kernel has to ask for more than 48 KiB.
  if (shared_bytes > 48 << 10)
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  kernel<<<static_cast<unsigned>(blocks), threads, shared_bytes,
           static_cast<cudaStream_t>(stream)>>>(args);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    throw std::runtime_error(std::string("a kernel did not start: ") + cudaGetErrorString(error));
  }
}

// Aligned to 128 bytes, and not initialised.
__device__ inline void* shared_memory() {
  extern __shared__ __align__(128) char block_bytes[];
  return block_bytes;
}

template <class T>
__device__ T read(const T* from) {
  return *from;
}

// nvcc splits a plain assignment of a pack into narrow stores, even one through a uint4. `__stwb`
// stays whole, but becomes a strong store, which is ordered more strictly than a kernel needs.
template <class T>
__device__ void write(T* to, const T& value) {
  if constexpr (alignof(T) == 16) {
    uint4 words[sizeof(T) / 16];
    memcpy(words, &value, sizeof(T));
    for (unsigned i = 0; i < sizeof(T) / 16; ++i) {
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(
                       __cvta_generic_to_global(reinterpret_cast<uint4*>(to) + i)),
                   "r"(words[i].x), "r"(words[i].y), "r"(words[i].z), "r"(words[i].w)
                   : "memory");
    }
  } else {
    *to = value;
  }
}

// Atomically. Floats that are not negative are in the order of their bits.
__device__ inline void raise_to(float* maximum, float value) {
  atomicMax(reinterpret_cast<int*>(maximum), __float_as_int(value));
}
#endif

// Calls `body` with a value of the type that `element` names.
template <class Body>
void with_type(Element element, const Body& body) {
  if (element == Element::kFloat) body(float{});
  if (element == Element::kBFloat16) body(__nv_bfloat16{});
  if (element == Element::kHalf) body(__half{});
}

inline Index blocks_for(Index items, int per_block = kThreads) {
  return std::max<Index>((items + per_block - 1) / per_block, 1);
}

__device__ inline Index thread_index() { return Index{blockIdx.x} * blockDim.x + threadIdx.x; }

__device__ inline std::uint32_t scramble(std::uint32_t bits) {
  bits = (bits ^ (bits >> 16)) * kScrambleFirst;
  return (bits ^ (bits >> 15)) * kScrambleSecond;
}

// N neighbouring values in registers.
template <int N = kPack>
struct Values {
  float at[N];
  __device__ float& operator[](int i) { return at[i]; }
  __device__ float operator[](int i) const { return at[i]; }
};

// The same in memory. Its alignment is what makes an access 16 bytes wide.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Stored {
  T at[N];
};

template <class T, int N = kPack>
__device__ Values<N> load(const void* base, Index offset) {
  const auto stored =
      read(reinterpret_cast<const Stored<T, N>*>(static_cast<const T*>(base) + offset));
  Values<N> values;
  for (int i = 0; i < N; ++i) values[i] = static_cast<float>(stored.at[i]);
  return values;
}

template <class T, int N>
__device__ void store(void* base, Index offset, const Values<N>& values) {
  Stored<T, N> stored;
  for (int i = 0; i < N; ++i) stored.at[i] = static_cast<T>(values[i]);
  write(reinterpret_cast<Stored<T, N>*>(static_cast<T*>(base) + offset), stored);
}

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Combines the lanes whose numbers differ in the bits from `low` up to, but not including, `high`,
// both powers of two. The whole warp must call it, and each lane gets its group's result.
template <class T, class Combine = Sum>
__device__ T reduce_lanes(T value, int low, int high, Combine combine = {}) {
  for (int bit = low; bit < high; bit *= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffffU, value, bit));
  }
  return value;
}

// The whole block must call it, and every thread gets the result.
template <class T, class Combine = Sum>
__device__ T reduce_block(T value, Combine combine = {}) {
  __shared__ T of_warp[kWarp];
  value = reduce_lanes(value, 1, kWarp, combine);
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, of_warp[warp]);
  __syncthreads();
  return value;
}

// Writes one thread's share of `Rows`, and keeps its largest magnitude.
template <class T>
class RowWriter {
 public:
  __device__ explicit RowWriter(const Rows& rows) : rows_(rows) {}

  __device__ void put(Index row, int column, const Values<>& values) {
    store<T>(rows_.values, row * rows_.stride + column, values);
    for (int i = 0; i < kPack; ++i) largest_ = fmaxf(largest_, fabsf(values[i]));
  }

  // The whole block must call it.
  __device__ void finish() const {
    if (!rows_.maxima) return;
    const float largest = static_cast<T>(reduce_block(largest_, Max()));
    if (threadIdx.x == 0) raise_to(rows_.maxima + blockIdx.x % kMaxima, largest);
  }

 private:
  Rows rows_;
  float largest_ = 0;
};

}  // namespace hone::kernels
