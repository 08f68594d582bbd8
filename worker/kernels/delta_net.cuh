// What the delta net's kernels share.
#pragma once

#include "worker/kernels/block_tiles.cuh"
#include "worker/kernels/delta_net.h"

namespace hone::kernels {

// Calls `body` with a value of the layer's type, and the size of its heads as a constant.
template <class Body>
void with_head(const DeltaLayer& layer, const Body& body) {
  with_type(layer.element, [&](auto value) {
    if (layer.key_dim == kDeltaHead) {
      body(value, std::integral_constant<int, kDeltaHead>());
    } else {
      body(value, std::integral_constant<int, kSmallDeltaHead>());
    }
  });
}

template <class T>
inline constexpr int kDeltaChunk =
    delta_chunk_size(std::is_same_v<T, __nv_bfloat16> ? Element::kBFloat16 : Element::kFloat);

// No job on Turing has bf16, whose plain products would not fit a thread's registers there.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
template <class T>
inline constexpr bool kCardHas = !std::is_same_v<T, __nv_bfloat16>;
#else
template <class T>
inline constexpr bool kCardHas = true;
#endif

// Starts a kernel whose shared memory is a `Shared`, which must fit the least card that has T.
template <class T, class Shared, class Args>
void start_with(void (*kernel)(Args), Index blocks, Stream stream, const Args& args) {
  static_assert(sizeof(Shared) <= most_shared_bytes(std::is_same_v<T, __nv_bfloat16> ? 86 : 75));
  start(kernel, blocks, kThreads, stream, args, sizeof(Shared));
}

__device__ inline float logistic(float x) { return __fdividef(1, 1 + __expf(-x)); }
// The slope of SiLU at x, given the logistic function of x.
__device__ inline float silu_slope(float x, float open) { return open * (1 + x * (1 - open)); }

struct TokenGates {
  float beta;
  float log_decay;
  // Of the log decay by a.
  float slope;
};

template <class T>
__device__ TokenGates gates_of(const DeltaLayer& layer, Index token, int head) {
  const Index row = token * layer.stride + head;
  const float b = load<T, 1>(layer.projected, row + layer.b_column)[0];
  const float a =
      load<T, 1>(layer.projected, row + layer.a_column)[0] + load<T, 1>(layer.dt_bias, head)[0];
  const float rate = expf(load<T, 1>(layer.a_log, head)[0]);
  return {logistic(b), -rate * (a > 20 ? a : log1pf(expf(a))), -rate * logistic(a)};
}

// One value head of one chunk, and where its matrices lie.
template <class T, int kDim>
struct HeadOfChunk {
  const DeltaChunks& args;
  TokenSpan span;
  int chunk;
  int head;

  __device__ HeadOfChunk(const DeltaChunks& args, int chunk, int head)
      : args(args), span(read(args.chunks + chunk)), chunk(chunk), head(head) {}

  __device__ StoredRows<const T> q() const { return in_mixed(key_head() * kDim); }
  __device__ StoredRows<const T> k() const {
    return in_mixed((args.key_heads + key_head()) * kDim);
  }
  __device__ StoredRows<const T> v(int column) const {
    return in_mixed((2 * args.key_heads + head) * kDim + column);
  }

  // Of [tokens, value_heads, width], from a column on.
  __device__ StoredRows<T> in(void* all, int column = 0, int width = kDim) const {
    return {static_cast<T*>(all) + (Index{span.first} * args.value_heads + head) * width + column,
            Index{args.value_heads} * width, span.count};
  }
  __device__ StoredRows<const T> of(const void* all, int column = 0, int width = kDim) const {
    const StoredRows<T> rows = in(const_cast<void*>(all), column, width);
    return {rows.first, rows.stride, rows.count};
  }

  __device__ ChunkDecays* decays(int row) const {
    return args.decays + Index{span.first + row} * args.value_heads + head;
  }
  // Where the head's memory starts at the chunk's first border, or one border later.
  __device__ Index border(bool is_after) const {
    return (Index{chunk - span.sequence - !is_after} * args.value_heads + head) * kDim * kDim;
  }

 private:
  __device__ int key_head() const { return head / (args.value_heads / args.key_heads); }
  __device__ StoredRows<const T> in_mixed(int column) const {
    return {static_cast<const T*>(args.mixed) + Index{span.first} * args.channels + column,
            args.channels, span.count};
  }
};

}  // namespace hone::kernels
