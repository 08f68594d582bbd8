// What the kernels share: wide loads, reductions in a fixed order, and the launch.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cstdint>

#include "worker/kernels/kernels.h"

namespace hone::kernels {

using Index = std::int64_t;

#ifdef __CUDACC__
template <class Args>
void start(void (*kernel)(Args), Index blocks, int threads, Stream stream, const Args& args) {
  kernel<<<static_cast<unsigned>(blocks), threads, 0, static_cast<cudaStream_t>(stream)>>>(args);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    throw std::runtime_error(std::string("a kernel did not start: ") + cudaGetErrorString(error));
  }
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
  const auto stored = *reinterpret_cast<const Stored<T, N>*>(static_cast<const T*>(base) + offset);
  Values<N> values;
  for (int i = 0; i < N; ++i) values[i] = static_cast<float>(stored.at[i]);
  return values;
}

template <class T, int N>
__device__ void store(void* base, Index offset, const Values<N>& values) {
  Stored<T, N> stored;
  for (int i = 0; i < N; ++i) stored.at[i] = static_cast<T>(values[i]);
  *reinterpret_cast<Stored<T, N>*>(static_cast<T*>(base) + offset) = stored;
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

}  // namespace hone::kernels
