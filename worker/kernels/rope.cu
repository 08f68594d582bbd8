// The split of the fused QKV product, the optional RMSNorm of each head, and RoPE, in one pass each
// way. Apart, the split alone costs a zero-fill and three additions in the backward pass.
//
// A few neighbouring lanes take one head of one token. Each holds a pack from the head's first half
// and the pack of the second half that turns with it.
#include "worker/kernels/device.cuh"

namespace hone::kernels {
namespace {

__host__ __device__ int lanes_per_head(const Rotation& args) {
  int lanes = 1;
  while (lanes * 2 * kPack < args.head_dim) lanes *= 2;
  return lanes;
}

__host__ __device__ Index thread_count(const Rotation& args) {
  return args.tokens * (args.heads + 2 * args.kv_heads) * lanes_per_head(args);
}

enum class Role { kQuery, kKey, kValue };

// Where one thread works. An inactive one touches no memory, but takes part in the shuffles.
struct Place {
  bool active;
  Role role;
  Index token;
  int head;
  int column;
  Index in_fused;
  Index in_split;
  Index angle;

  __device__ Place(const Rotation& args, Index thread) {
    const int lanes = lanes_per_head(args);
    const int all_heads = args.heads + 2 * args.kv_heads;
    const Index item = thread >> (__ffs(lanes) - 1);
    token = item / all_heads;
    head = static_cast<int>(item - token * all_heads);
    column = static_cast<int>(thread & (lanes - 1)) * kPack;
    active = token < args.tokens && column < args.head_dim / 2;
    role = head < args.heads                   ? Role::kQuery
           : head < args.heads + args.kv_heads ? Role::kKey
                                               : Role::kValue;
    const Index split_head = role == Role::kQuery
                                 ? token * args.heads + head
                                 : token * args.kv_heads + (head - args.heads) % args.kv_heads;
    in_fused = item * args.head_dim + column;
    in_split = split_head * args.head_dim + column;
    angle = token * (args.head_dim / 2) + column;
  }

  __device__ bool turns() const { return active && role != Role::kValue; }

  template <class Pointer>
  __device__ Pointer pick(Pointer query, Pointer key, Pointer value) const {
    return role == Role::kQuery ? query : role == Role::kKey ? key : value;
  }
};

// A thread's share of a head: kPack values from each half.
using Share = Values<2 * kPack>;

template <class T>
__device__ Share load_share(const Rotation& args, const void* base, Index offset, bool wanted) {
  Share share{};
  if (!wanted) return share;
  for (int half = 0; half < 2; ++half) {
    const Values<> pack = load<T>(base, offset + half * (args.head_dim / 2));
    for (int i = 0; i < kPack; ++i) share[half * kPack + i] = pack[i];
  }
  return share;
}

__device__ Values<> half_of(const Share& share, int half) {
  Values<> pack;
  for (int i = 0; i < kPack; ++i) pack[i] = share[half * kPack + i];
  return pack;
}

template <class T>
__device__ void store_share(const Rotation& args, void* base, Index offset, const Share& share) {
  for (int half = 0; half < 2; ++half)
    store<T>(base, offset + half * (args.head_dim / 2), half_of(share, half));
}

template <class T>
__device__ Share load_weight(const Rotation& args, const Place& place) {
  const void* weight = place.role == Role::kQuery ? args.q_weight : args.k_weight;
  return load_share<T>(args, weight, place.column, place.turns());
}

// `direction` is 1, or -1 to turn back.
__device__ void turn(const Rotation& args, const Place& place, float direction, Share& share) {
  const Values<> cos = load<float>(args.cos, place.angle);
  const Values<> sin = load<float>(args.sin, place.angle);
  for (int i = 0; i < kPack; ++i) {
    const float first = share[i];
    const float second = share[kPack + i];
    share[i] = first * cos[i] - direction * second * sin[i];
    share[kPack + i] = second * cos[i] + direction * first * sin[i];
  }
}

// The mean of a[i] * b[i] over the head.
__device__ float mean_product(const Rotation& args, const Share& a, const Share& b) {
  float sum = 0;
  for (int i = 0; i < 2 * kPack; ++i) sum += a[i] * b[i];
  return reduce_lanes(sum, 1, lanes_per_head(args)) / args.head_dim;
}

// The norms are a template parameter, so that a model without them does not pay their registers.
template <class T, bool kNorms>
__global__ void __launch_bounds__(kThreads) rope_forward(RopeForward args) {
  const Place place(args, thread_index());
  Share x = load_share<T>(args, args.qkv, place.in_fused, place.active);
  if constexpr (kNorms) {
    const float inverse_rms = rsqrtf(mean_product(args, x, x) + args.epsilon);
    const Share weight = load_weight<T>(args, place);
    if (place.turns()) {
      for (int i = 0; i < 2 * kPack; ++i) x[i] = x[i] * inverse_rms * weight[i];
    }
  }
  if (place.turns()) turn(args, place, 1, x);
  if (place.active) store_share<T>(args, place.pick(args.q, args.k, args.v), place.in_split, x);
}

// Leaves one part of each weight's gradient for each warp.
__device__ void store_weight_part(const RopeBackward& args, int which, Share d_weight) {
  const int lanes = lanes_per_head(args);
  for (int i = 0; i < 2 * kPack; ++i) d_weight[i] = reduce_lanes(d_weight[i], lanes, kWarp);
  const int column = static_cast<int>(threadIdx.x % kWarp) * kPack;
  if (column >= args.head_dim / 2) return;
  const Index part = 2 * (thread_index() / kWarp) + which;
  store_share<float>(args, args.d_weight_parts, part * args.head_dim + column, d_weight);
}

template <class T, bool kNorms>
__global__ void __launch_bounds__(kThreads) rope_backward(RopeBackward args) {
  Share d_q_weight{};
  Share d_k_weight{};
  const Index stride = Index{gridDim.x} * kThreads;
  RowWriter<T> writer(args.d_qkv);
  for (Index first = Index{blockIdx.x} * kThreads; first < thread_count(args); first += stride) {
    const Place place(args, first + threadIdx.x);
    const void* source = place.pick(args.d_q, args.d_k, args.d_v);
    Share d = load_share<T>(args, source, place.in_split, place.active);
    if (place.turns()) turn(args, place, -1, d);

    if constexpr (kNorms) {
      Share normed = load_share<T>(args, args.qkv, place.in_fused, place.turns());
      const float inverse_rms = rsqrtf(mean_product(args, normed, normed) + args.epsilon);
      Share weighted = load_weight<T>(args, place);
      for (int i = 0; i < 2 * kPack; ++i) {
        normed[i] *= inverse_rms;
        weighted[i] *= d[i];
      }
      const float along = mean_product(args, weighted, normed);
      if (place.turns()) {
        for (int i = 0; i < 2 * kPack; ++i) {
          d_q_weight[i] += place.role == Role::kQuery ? d[i] * normed[i] : 0;
          d_k_weight[i] += place.role == Role::kKey ? d[i] * normed[i] : 0;
          d[i] = inverse_rms * (weighted[i] - normed[i] * along);
        }
      }
    }
    if (!place.active) continue;
    for (int half = 0; half < 2; ++half) {
      writer.put(place.token,
                 place.head * args.head_dim + half * (args.head_dim / 2) + place.column,
                 half_of(d, half));
    }
  }
  writer.finish();
  if (!kNorms || !args.d_weight_parts) return;
  store_weight_part(args, 0, d_q_weight);
  store_weight_part(args, 1, d_k_weight);
}

}  // namespace

void launch(const RopeForward& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    using T = decltype(value);
    start(args.q_weight ? rope_forward<T, true> : rope_forward<T, false>,
          blocks_for(thread_count(args)), kThreads, stream, args);
  });
}

void launch(const RopeBackward& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    using T = decltype(value);
    start(args.q_weight ? rope_backward<T, true> : rope_backward<T, false>, args.blocks, kThreads,
          stream, args);
  });
}

}  // namespace hone::kernels
