// The split of the fused QKV product, the optional RMSNorm of each head, and RoPE, in one pass each
// way. Apart, the split alone costs a zero-fill and three additions in the backward pass.
//
// A few neighbouring lanes take one head of one token. Each holds two packs that turn with each
// other. Where only the start of a head turns, the later lanes hold two packs of the rest.
#include "worker/kernels/device.cuh"

namespace hone::kernels {
namespace {

__host__ __device__ int lanes_per_head(const Rotation& args) {
  int lanes = 1;
  while (lanes * 2 * kPack < args.head_dim) lanes *= 2;
  return lanes;
}

__host__ __device__ Index thread_count(const Rotation& args) {
  return args.tokens * args.fused_heads * lanes_per_head(args);
}

// Whether the heads differ from those of Llama and Qwen3, which turn whole and have no options.
bool has_options(const Rotation& args) {
  return 2 * args.pairs != args.head_dim || args.norm_offset != 0 || args.norms_values ||
         args.values_are_keys || args.has_gate;
}

// Tells the compiler so, which then leaves out the options' code and registers.
__device__ void assume_no_options(Rotation& args) {
  args.pairs = args.head_dim / 2;
  args.norm_offset = 0;
  args.norms_values = args.values_are_keys = args.has_gate = false;
}

// Where in a head the two packs of a lane lie.
struct Columns {
  bool exist;
  bool turn;
  int first;
  int gap;

  __device__ Columns(const Rotation& args, int lane) {
    const int half = args.head_dim / 2;
    exist = lane * kPack < half;
    turn = args.pairs == half || lane * kPack < args.pairs;
    first = lane * kPack + (turn ? 0 : args.pairs);
    gap = turn ? args.pairs : half - args.pairs;
  }
};

enum class Role { kQuery, kKey, kValue, kGate };

// Where one thread works. An inactive one touches no memory, but takes part in the shuffles.
struct Place {
  Columns columns;
  bool active;
  Role role;
  Index token;
  int head;
  Index in_fused;
  Index in_split;
  Index angle;

  __device__ Place(const Rotation& args, Index thread)
      : columns(args, static_cast<int>(thread & (lanes_per_head(args) - 1))) {
    const Index item = thread >> (__ffs(lanes_per_head(args)) - 1);
    token = item / args.fused_heads;
    head = static_cast<int>(item - token * args.fused_heads);
    active = token < args.tokens && columns.exist;
    const int per_query = args.has_gate ? 2 : 1;
    const int kv_head = head - per_query * args.heads;
    role = kv_head < 0               ? (head % per_query == 0 ? Role::kQuery : Role::kGate)
           : kv_head < args.kv_heads ? Role::kKey
                                     : Role::kValue;
    const Index split_head =
        kv_head < 0 ? token * args.heads + head / per_query
                    : token * args.kv_heads + kv_head - (role == Role::kKey ? 0 : args.kv_heads);
    in_fused = item * args.head_dim + columns.first;
    in_split = split_head * args.head_dim + columns.first;
    angle = token * args.pairs + columns.first;
  }

  __device__ bool is_query_or_key() const {
    return active && (role == Role::kQuery || role == Role::kKey);
  }
  __device__ bool turns() const { return is_query_or_key() && columns.turn; }
  __device__ bool is_normed(const Rotation& args) const {
    return is_query_or_key() || (active && role == Role::kValue && args.norms_values);
  }
  __device__ bool is_value_too(const Rotation& args) const {
    return active && role == Role::kKey && args.values_are_keys;
  }

  template <class Pointer>
  __device__ Pointer pick(Pointer query, Pointer key, Pointer value, Pointer gate) const {
    return role == Role::kQuery   ? query
           : role == Role::kKey   ? key
           : role == Role::kValue ? value
                                  : gate;
  }
};

// A thread's share of a head: its two packs.
using Share = Values<2 * kPack>;

template <class T>
__device__ Share load_share(const Columns& columns, const void* base, Index offset, bool wanted) {
  Share share{};
  if (!wanted) return share;
  for (int half = 0; half < 2; ++half) {
    const Values<> pack = load<T>(base, offset + half * columns.gap);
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
__device__ void store_share(const Columns& columns, void* base, Index offset, const Share& share) {
  for (int half = 0; half < 2; ++half)
    store<T>(base, offset + half * columns.gap, half_of(share, half));
}

// Ones for values, whose norm has no weight.
template <class T>
__device__ Share load_weight(const Rotation& args, const Place& place) {
  const void* base = place.role == Role::kQuery ? args.q_weight : args.k_weight;
  Share weight = load_share<T>(place.columns, base, place.columns.first, place.is_query_or_key());
  const float offset = args.norms_values && place.role == Role::kValue ? 1 : args.norm_offset;
  if (offset == 0) return weight;
  for (int i = 0; i < 2 * kPack; ++i) weight[i] += offset;
  return weight;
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

// Norms and options are template parameters, so that a model without them does not pay their
// registers.
template <class T, bool kNorms, bool kOptions>
__global__ void __launch_bounds__(kThreads) rope_forward(RopeForward args) {
  if constexpr (!kOptions) assume_no_options(args);
  const Place place(args, thread_index());
  Share x = load_share<T>(place.columns, args.qkv, place.in_fused, place.active);
  const auto store_to = [&](void* base) { store_share<T>(place.columns, base, place.in_split, x); };
  if (place.is_value_too(args) && !args.norms_values) store_to(args.v);
  if constexpr (kNorms) {
    const float inverse_rms = rsqrtf(mean_product(args, x, x) + args.epsilon);
    const Share weight = load_weight<T>(args, place);
    if (place.is_normed(args)) {
      for (int i = 0; i < 2 * kPack; ++i) x[i] *= inverse_rms;
      if (place.is_value_too(args) && args.norms_values) store_to(args.v);
      for (int i = 0; i < 2 * kPack; ++i) x[i] *= weight[i];
    }
  }
  if (place.turns()) turn(args, place, 1, x);
  if (place.active) store_to(place.pick(args.q, args.k, args.v, args.gate));
}

// Leaves one part of each weight's gradient for each warp.
__device__ void store_weight_part(const RopeBackward& args, int which, Share d_weight) {
  const int lanes = lanes_per_head(args);
  for (int i = 0; i < 2 * kPack; ++i) d_weight[i] = reduce_lanes(d_weight[i], lanes, kWarp);
  const Columns columns(args, static_cast<int>(threadIdx.x % kWarp));
  if (!columns.exist) return;
  const Index part = 2 * (thread_index() / kWarp) + which;
  store_share<float>(columns, args.d_weight_parts, part * args.head_dim + columns.first, d_weight);
}

template <class T>
__device__ void add_value_gradient(const RopeBackward& args, const Place& place, Share& sum) {
  const Share d_value = load_share<T>(place.columns, args.d_v, place.in_split, true);
  for (int i = 0; i < 2 * kPack; ++i) sum[i] += d_value[i];
}

template <class T, bool kNorms, bool kOptions>
__global__ void __launch_bounds__(kThreads) rope_backward(RopeBackward args) {
  if constexpr (!kOptions) assume_no_options(args);
  Share d_q_weight{};
  Share d_k_weight{};
  const Index stride = Index{gridDim.x} * kThreads;
  RowWriter<T> writer(args.d_qkv);
  for (Index first = Index{blockIdx.x} * kThreads; first < thread_count(args); first += stride) {
    const Place place(args, first + threadIdx.x);
    const void* source = place.pick(args.d_q, args.d_k, args.d_v, args.d_gate);
    Share d = load_share<T>(place.columns, source, place.in_split, place.active);
    if (place.turns()) turn(args, place, -1, d);

    if constexpr (kNorms) {
      Share normed = load_share<T>(place.columns, args.qkv, place.in_fused, place.is_normed(args));
      const float inverse_rms = rsqrtf(mean_product(args, normed, normed) + args.epsilon);
      Share weighted = load_weight<T>(args, place);
      for (int i = 0; i < 2 * kPack; ++i) {
        normed[i] *= inverse_rms;
        weighted[i] *= d[i];
      }
      if (place.is_value_too(args) && args.norms_values)
        add_value_gradient<T>(args, place, weighted);
      const float along = mean_product(args, weighted, normed);
      if (place.is_normed(args)) {
        for (int i = 0; i < 2 * kPack; ++i) {
          d_q_weight[i] += place.role == Role::kQuery ? d[i] * normed[i] : 0;
          d_k_weight[i] += place.role == Role::kKey ? d[i] * normed[i] : 0;
          d[i] = inverse_rms * (weighted[i] - normed[i] * along);
        }
      }
    }
    if (!place.active) continue;
    if (place.is_value_too(args) && !args.norms_values) add_value_gradient<T>(args, place, d);
    const int column = place.head * args.head_dim + place.columns.first;
    for (int half = 0; half < 2; ++half)
      writer.put(place.token, column + half * place.columns.gap, half_of(d, half));
  }
  writer.finish();
  if (!kNorms || !args.d_weight_parts) return;
  store_weight_part(args, 0, d_q_weight);
  store_weight_part(args, 1, d_k_weight);
}

template <class T, bool kOptions>
auto kernel_for(const RopeForward& args) {
  return args.q_weight ? rope_forward<T, true, kOptions> : rope_forward<T, false, kOptions>;
}

template <class T, bool kOptions>
auto kernel_for(const RopeBackward& args) {
  return args.q_weight ? rope_backward<T, true, kOptions> : rope_backward<T, false, kOptions>;
}

template <class Args>
void start_rope(const Args& args, Index blocks, Stream stream) {
  with_type(args.element, [&](auto value) {
    using T = decltype(value);
    start(has_options(args) ? kernel_for<T, true>(args) : kernel_for<T, false>(args), blocks,
          kThreads, stream, args);
  });
}

}  // namespace

void launch(const RopeForward& args, Stream stream) {
  start_rope(args, blocks_for(thread_count(args)), stream);
}

void launch(const RopeBackward& args, Stream stream) { start_rope(args, args.blocks, stream); }

}  // namespace hone::kernels
