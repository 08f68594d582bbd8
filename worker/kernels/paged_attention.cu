// Attention for a generated token, which is bound by reading the cache. A warp reads one part of a
// key head's pages once for several of the heads that share it, and a second kernel joins the
// parts.
#include <cfloat>

#include "worker/kernels/device.cuh"
#include "worker/kernels/paged_attention.h"

namespace hone::kernels {
namespace {

constexpr int kPagedThreads = 4 * kWarp;
// The packs of queries, and as many of sums, that a lane keeps in registers.
constexpr int kHeldPacks = 4;

// The lanes that share `count` items: a power of two, and at most a warp.
__host__ __device__ int lanes_for(int count) {
  int lanes = 1;
  while (lanes < count && lanes < kWarp) lanes *= 2;
  return lanes;
}

__device__ int first_seen_key(const PagedAttention& args, int length) {
  return args.window > 0 && length > args.window ? length - args.window : 0;
}

template <class T, int kPacks>
struct KeyAndValue {
  Stored<T, kPack> key[kPacks];
  Stored<T, kPack> value[kPacks];
};

// Where a lane's pack lies in a head, of which `lanes` share each key.
__device__ int column_of_pack(int pack, int lanes) {
  return (static_cast<int>(threadIdx.x) % kWarp % lanes + pack * kWarp) * kPack;
}

// A lane's share of one head's query, and of its softmax over the keys so far.
template <class T, int kPacks>
class RunningHead {
 public:
  __device__ void load_query(const PagedAttention& args, Index head, int lanes) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const int column = column_of_pack(pack, lanes);
      if (column < args.head_dim) query_[pack] = load<T>(args.q, head * args.head_dim + column);
    }
  }

  __device__ void add(const PagedAttention& args, const KeyAndValue<T, kPacks>& own, bool counts,
                      int lanes) {
    float score = 0;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      for (int i = 0; i < kPack; ++i)
        score += query_[pack][i] * static_cast<float>(own.key[pack].at[i]);
    }
    score = reduce_lanes(score, 1, lanes) * args.scale;
    if (args.soft_cap > 0) score = args.soft_cap * tanhf(score / args.soft_cap);
    const float peak = fmaxf(peak_, score);
    const float shrinks = __expf(peak_ - peak);
    const float weight = counts ? __expf(score - peak) : 0;
    peak_ = peak;
    mass_ = mass_ * shrinks + weight;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      for (int i = 0; i < kPack; ++i)
        sum_[pack][i] =
            sum_[pack][i] * shrinks + weight * static_cast<float>(own.value[pack].at[i]);
    }
  }

  // Joins the lanes that took different keys.
  __device__ void write(const PagedAttentionInParts& args, Index place, int lanes) const {
    const int lane = static_cast<int>(threadIdx.x) % kWarp;
    const float peak = reduce_lanes(peak_, lanes, kWarp, Max());
    const float shrinks = __expf(peak_ - peak);
    const float mass = reduce_lanes(mass_ * shrinks, lanes, kWarp);
    if (lane == 0) store<float>(args.part_masses, 2 * place, Values<2>{{peak, mass}});
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const int column = column_of_pack(pack, lanes);
      Values<> sum;
      for (int i = 0; i < kPack; ++i) sum[i] = reduce_lanes(sum_[pack][i] * shrinks, lanes, kWarp);
      if (lane < lanes && column < args.head_dim)
        store<float>(args.part_sums, place * args.head_dim + column, sum);
    }
  }

 private:
  Values<> query_[kPacks] = {};
  Values<> sum_[kPacks] = {};
  float peak_ = -FLT_MAX;
  float mass_ = 0;
};

// Some lanes share a key, with kPacks each, and the warp takes as many keys at once as that allows.
template <class T, int kPacks>
__global__ void __launch_bounds__(kPagedThreads) attend_to_part(PagedAttentionInParts args) {
  constexpr int kHeads = kHeldPacks / kPacks;
  const int group = args.heads / args.kv_heads;
  const int chunks = (group + kHeads - 1) / kHeads;
  const auto warp = static_cast<int>(thread_index() / kWarp);
  const int chunk = warp % chunks;
  const int kv_head = warp / chunks % args.kv_heads;
  const int part = warp / chunks / args.kv_heads % args.parts;
  const int sequence = warp / chunks / args.kv_heads / args.parts;
  if (sequence >= args.sequences) return;
  const int length = read(args.lengths + sequence);
  const int begin = first_seen_key(args, length) + part * args.part_keys;
  if (begin >= length) return;
  const int end = begin + args.part_keys < length ? begin + args.part_keys : length;

  const int lane = static_cast<int>(threadIdx.x) % kWarp;
  const int lanes = lanes_for(args.head_dim / kPack);
  const int heads = group - chunk * kHeads;
  const Index first_head = Index{sequence} * args.heads + kv_head * group + chunk * kHeads;
  RunningHead<T, kPacks> running[kHeads];
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    if (head < heads) running[head].load_query(args, first_head + head, lanes);
  }

  // A lane that is past the last key or column reads the last or the first, and it counts for 0.
  const std::int32_t* const pages = args.pages + read(args.first_pages + sequence);
  const auto fetch = [&](int wanted) {
    const int key = wanted < end ? wanted : end - 1;
    const Index row = Index{read(pages + key / kPageTokens)} * kPageTokens + key % kPageTokens;
    KeyAndValue<T, kPacks> both;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const int column =
          column_of_pack(pack, lanes) < args.head_dim ? column_of_pack(pack, lanes) : 0;
      const Index at = ((row * args.kv_heads + kv_head) * args.head_dim + column) / kPack;
      both.key[pack] = read(static_cast<const Stored<T, kPack>*>(args.k) + at);
      both.value[pack] = read(static_cast<const Stored<T, kPack>*>(args.v) + at);
    }
    return both;
  };

  KeyAndValue<T, kPacks> next = fetch(begin + lane / lanes);
  for (int first = begin; first < end; first += kWarp / lanes) {
    const int key = first + lane / lanes;
    const KeyAndValue<T, kPacks> own = next;
    next = fetch(key + kWarp / lanes);
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      if (head < heads) running[head].add(args, own, key < end, lanes);
    }
  }

#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    if (head < heads) running[head].write(args, (first_head + head) * args.parts + part, lanes);
  }
}

// The lanes that share a pack of the result each take some of the parts.
template <class T>
__global__ void __launch_bounds__(kThreads) join_parts(PagedAttentionInParts args) {
  const int lanes = lanes_for(args.parts);
  const int lane = static_cast<int>(threadIdx.x) % lanes;
  const Index values = Index{args.sequences} * args.heads * args.head_dim;
  const Index wanted = thread_index() / lanes * kPack;
  const Index offset = wanted < values ? wanted : 0;
  const Index head = offset / args.head_dim;
  const int length = read(args.lengths + head / args.heads);
  const int parts = (length - first_seen_key(args, length) + args.part_keys - 1) / args.part_keys;

  const float sink = args.sinks ? read(args.sinks + head % args.heads) : -FLT_MAX;
  float peak = sink;
  for (int part = lane; part < parts; part += lanes)
    peak = fmaxf(peak, read(args.part_masses + 2 * (head * args.parts + part)));
  peak = reduce_lanes(peak, 1, lanes, Max());
  float mass = 0;
  Values<> sum{};
  for (int part = lane; part < parts; part += lanes) {
    const Index place = head * args.parts + part;
    const Values<2> own = load<float, 2>(args.part_masses, 2 * place);
    const Values<> term =
        load<float>(args.part_sums, place * args.head_dim + offset % args.head_dim);
    const float shrinks = __expf(own[0] - peak);
    mass += own[1] * shrinks;
    for (int i = 0; i < kPack; ++i) sum[i] += term[i] * shrinks;
  }
  mass = reduce_lanes(mass, 1, lanes) + __expf(sink - peak);
  for (int i = 0; i < kPack; ++i) sum[i] = reduce_lanes(sum[i], 1, lanes) / mass;
  if (lane == 0 && wanted < values) store<T>(args.out, offset, sum);
}

}  // namespace

void launch(const PagedAttentionInParts& args, Stream stream) {
  const bool is_wide = args.head_dim > kWarp * kPack;
  const Index chunks = blocks_for(args.heads / args.kv_heads, kHeldPacks / (is_wide ? 2 : 1));
  const Index warps = chunks * args.kv_heads * args.parts * args.sequences;
  const Index packs = Index{args.sequences} * args.heads * args.head_dim / kPack;
  with_type(args.element, [&](auto value) {
    using T = decltype(value);
    start(is_wide ? attend_to_part<T, 2> : attend_to_part<T, 1>,
          blocks_for(warps * kWarp, kPagedThreads), kPagedThreads, stream, args);
    start(join_parts<T>, blocks_for(packs * lanes_for(args.parts)), kThreads, stream, args);
  });
}

}  // namespace hone::kernels
