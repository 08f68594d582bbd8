// Lets the kernels' own source run on a CPU. It is included ahead of each .cu file.
//
// Each CUDA thread of a block is a fibre that runs until it has to wait, so a missing barrier gives
// wrong values every time. Blocks run one after another, which lets shared memory be static.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cmath>
#include <cstdint>
#include <functional>

#include "tests/standin/launch.h"

#undef __shared__
#undef __launch_bounds__
#define __shared__ static
#define __launch_bounds__(...)

namespace hone::kernels {

struct Coordinate {
  unsigned x;
};
inline Coordinate threadIdx;
inline Coordinate blockIdx;
inline Coordinate blockDim;
inline Coordinate gridDim;

void run_grid(std::int64_t blocks, int threads, int shared_bytes,
              const std::function<void()>& kernel);
void* shared_memory();
void __syncthreads();
double exchange_in_warp(double value, int lane_mask);

template <class Args>
void start(void (*kernel)(Args), std::int64_t blocks, int threads, void* stream, const Args& args,
           int shared_bytes = 0) {
  standin::launch(typeid(Args), stream, shared_bytes,
                  [&] { run_grid(blocks, threads, shared_bytes, [&] { kernel(args); }); });
}

template <class T>
T read(const T* from) {
  T value;
  standin::read_bytes(&value, from, sizeof(T), alignof(T));
  return value;
}

template <class T>
void write(T* to, const T& value) {
  standin::write_bytes(to, &value, sizeof(T), alignof(T));
}

inline void raise_to(float* maximum, float value) {
  write(maximum, std::fmax(read(maximum), value));
}

template <class T>
T __shfl_xor_sync(unsigned /*members*/, T value, int lane_mask) {
  return static_cast<T>(exchange_in_warp(value, lane_mask));
}

inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline float __expf(float x) { return std::exp(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

}  // namespace hone::kernels
