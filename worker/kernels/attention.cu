// Flash attention for what LibTorch's lacks: a soft cap, fp32, cards before Ampere, and heads of
// any width. Scores exist only a tile at a time, and tiles that the mask hides are never visited.
//
// A block owns a span of one head's queries and walks over the keys that they see. The backward
// pass does that for the queries' gradient, and then the reverse for the keys' and values', so each
// sum has one owner and a fixed order. Heads pass through shared memory a span of columns at a
// time, which makes the same 54 KiB or less do for every width.
#include "worker/kernels/attention.h"
#include "worker/kernels/tiles.cuh"

namespace hone::kernels {
namespace {

// The side of the square tiles: in queries, in keys and in a head's columns.
constexpr int kSpan = 64;
constexpr int kSpanStride = kSpan + kPack;
// Between products, a thread has this many neighbouring values of one row of a tile.
constexpr int kShare = kSpan * kSpan / kThreads;
constexpr int kRowThreads = kSpan / kShare;
// Finite, so that a query that has seen no key yet gives no NaN.
constexpr float kNoScore = -1e30F;

using Share = Values<kShare>;

__host__ __device__ constexpr int spans_in(int count, int span = kSpan) {
  return (count + span - 1) / span;
}
__device__ int at_most(int value, int limit) { return value < limit ? value : limit; }
__device__ int at_least(int value, int limit) { return value > limit ? value : limit; }
__device__ int share_row() { return static_cast<int>(threadIdx.x) / kRowThreads; }
__device__ int share_column() { return static_cast<int>(threadIdx.x) % kRowThreads * kShare; }

struct Range {
  int begin;
  int end;

  __device__ bool has(int index) const { return begin <= index && index < end; }
  // Up to kSpan of it.
  __device__ Range span_from(int first) const { return {first, at_most(first + kSpan, end)}; }
};

// Queries and keys are numbered as the batch's rows.
struct Sequence {
  Range queries;
  Range keys;
  // How many keys a query may see before and after its own.
  int behind;
  int ahead;

  __device__ Sequence(const Attention& args, int index)
      : queries{read(args.query_bounds + index), read(args.query_bounds + index + 1)},
        keys{read(args.key_bounds + index), read(args.key_bounds + index + 1)},
        behind(args.window > 0 ? args.window - 1 : 1 << 30),
        ahead(args.causal ? 0 : behind) {}

  // From a query's number to that of its own key.
  __device__ int shift() const { return keys.end - queries.end; }
  __device__ Range keys_seen_by(Range some) const {
    return {at_least(some.begin + shift() - behind, keys.begin),
            at_most(some.end + shift() + ahead, keys.end)};
  }
  __device__ Range keys_seen_by(int query) const {
    return queries.has(query) ? keys_seen_by(Range{query, query + 1}) : Range{0, 0};
  }
  __device__ Range queries_that_see(Range some) const {
    return {at_least(some.begin - shift() - ahead, queries.begin),
            at_most(some.end - shift() + behind, queries.end)};
  }
};

// What a block owns. Registers hold the sums of kSpans spans of columns, so a wider head is divided
// among blocks, which each make all of its scores.
template <int kSpans>
struct Assignment {
  int first_column;
  int head;
  int sequence;
  int span;

  static Index blocks(const Attention& args, int heads, int most_tokens) {
    return Index{spans_in(args.head_dim, kSpans * kSpan)} * heads * args.sequences *
           spans_in(most_tokens);
  }

  __device__ Assignment(const Attention& args, int heads) {
    const int parts = spans_in(args.head_dim, kSpans * kSpan);
    const auto block = static_cast<int>(blockIdx.x);
    first_column = block % parts * kSpans * kSpan;
    head = block / parts % heads;
    sequence = block / parts / heads % args.sequences;
    span = block / parts / heads / args.sequences;
  }

  // Under a causal mask the last queries and the first keys have the most work, so they go first.
  __device__ Range queries_of(const Attention& args, const Sequence& own) const {
    return own.queries.span_from(own.queries.begin +
                                 (spans_in(args.most_queries) - 1 - span) * kSpan);
  }
  __device__ Range keys_of(const Sequence& own) const {
    return own.keys.span_from(own.keys.begin + span * kSpan);
  }
};

// One head of a span of tokens, in device memory.
template <class T>
struct HeadRows {
  const T* first;
  Index stride;
  int count;

  __device__ HeadRows(const Attention& args, Attention::Heads all, int head, Range tokens)
      : first(static_cast<const T*>(all.values) + tokens.begin * all.stride + head * args.head_dim),
        stride(all.stride),
        count(tokens.end - tokens.begin) {}
};

// A block's products, through three tiles of shared memory. The whole block must make each call.
template <class T, int kSpans>
class TileProducts {
 public:
  static constexpr int kSharedBytes = kSpan * kSpanStride * (2 * sizeof(T) + sizeof(float));

  // A warp's part of a tile.
  using Part = Tiles<T, 1, 2>;
  struct Sums {
    Part spans[kSpans];
  };

  __device__ TileProducts(int head_dim, int first_column)
      : head_dim_(head_dim), first_column_(first_column) {}

  // The thread's share of the dot products of each row of `a` with each of `b`.
  __device__ Share dots(HeadRows<T> a, HeadRows<T> b) const {
    Part part;
    for (int column = 0; column < head_dim_; column += kSpan) {
      __syncthreads();
      stage(left(), a, column);
      stage(right(), b, column);
      __syncthreads();
      if (part_row() < a.count && part_column() < b.count) {
        part.add_product(left().from(part_row(), 0), right().transposed().from(0, part_column()),
                         depth_for(head_dim_ - column));
      }
    }
    return share_of(part);
  }

  // The sums += weights b, or with kTransposed weights' b. It must follow `dots`.
  template <bool kTransposed = false>
  __device__ void add(Sums& sums, int rows, const Share& weights, HeadRows<T> b) const {
    put(left(), weights);
    const Staged<T, kTransposed> a{left().first, kSpanStride};
#pragma unroll
    for (int i = 0; i < kSpans; ++i) {
      const int column = first_column_ + i * kSpan;
      if (column >= head_dim_) break;
      if (i > 0) __syncthreads();
      stage(right(), b, column);
      __syncthreads();
      if (part_row() < rows && column + part_column() < head_dim_) {
        sums.spans[i].add_product(a.from(part_row(), 0), right().from(0, part_column()),
                                  depth_for(b.count));
      }
    }
  }

  // Each row by its threads' factor. It must follow `dots`.
  __device__ void scale_rows(Sums& sums, float factor) const {
    Share same;
    for (int i = 0; i < kShare; ++i) same[i] = factor;
    put(results(), same);
    __syncthreads();
    Part factors;
    factors.load(results().from(part_row(), part_column()));
#pragma unroll
    for (Part& part : sums.spans) part.multiply(factors);
  }

  // Likewise scaled, to one head of the contiguous [tokens, heads, head_dim].
  __device__ void save(Sums& sums, float factor, void* to, Range tokens, int heads,
                       int head) const {
    const int token = tokens.begin + share_row();
#pragma unroll
    for (int i = 0; i < kSpans; ++i) {
      if (first_column_ + i * kSpan >= head_dim_) break;
      __syncthreads();
      const Share share = share_of(sums.spans[i]);
#pragma unroll
      for (int at = 0; at < kShare; at += kPack) {
        const int column = first_column_ + i * kSpan + share_column() + at;
        Values<> pack;
        for (int j = 0; j < kPack; ++j) pack[j] = share[at + j] * factor;
        if (token < tokens.end && column < head_dim_)
          store<T>(to, (Index{token} * heads + head) * head_dim_ + column, pack);
      }
    }
  }

 private:
  __device__ static Staged<float> results() {
    return {static_cast<float*>(shared_memory()), kSpanStride};
  }
  __device__ static Staged<T> left() {
    return {reinterpret_cast<T*>(results().at(kSpan, 0)), kSpanStride};
  }
  __device__ static Staged<T> right() { return left().from(kSpan, 0); }
  __device__ static int part_row() { return static_cast<int>(threadIdx.x) / kWarp / 2 * kTile; }
  __device__ static int part_column() {
    return static_cast<int>(threadIdx.x) / kWarp % 2 * 2 * kTile;
  }
  __device__ static int depth_for(int count) {
    return at_most(spans_in(count, kTile) * kTile, kSpan);
  }

  // Past the rows' ends it has zeros.
  __device__ void stage(Staged<T> to, HeadRows<T> from, int first_column) const {
    using Pack = Stored<T, kPack>;
#pragma unroll
    for (int round = 0; round < kShare / kPack; ++round) {
      const int place = (round * kThreads + static_cast<int>(threadIdx.x)) * kPack;
      const int row = place / kSpan;
      const int column = first_column + place % kSpan;
      Pack pack{};
      if (row < from.count && column < head_dim_)
        pack = read(reinterpret_cast<const Pack*>(from.first + row * from.stride + column));
      *reinterpret_cast<Pack*>(to.at(row, place % kSpan)) = pack;
    }
  }

  template <class Kept>
  __device__ static void put(Staged<Kept> to, const Share& share) {
    Stored<Kept, kShare> stored;
    for (int i = 0; i < kShare; ++i) stored.at[i] = static_cast<Kept>(share[i]);
    *reinterpret_cast<Stored<Kept, kShare>*>(to.at(share_row(), share_column())) = stored;
  }

  __device__ static Share share_of(Part& part) {
    part.store(results().from(part_row(), part_column()));
    __syncthreads();
    const auto stored =
        *reinterpret_cast<Stored<float, kShare>*>(results().at(share_row(), share_column()));
    Share share;
    for (int i = 0; i < kShare; ++i) share[i] = stored.at[i];
    return share;
  }

  int head_dim_;
  int first_column_;
};

// Turns dot products into scores. Returns the cap's derivatives.
__device__ Share to_scores(const Attention& args, Share& dots) {
  Share slopes;
  if (args.soft_cap > 0) {
    const float factor = args.scale / args.soft_cap;
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const float bounded = tanhf(dots[i] * factor);
      dots[i] = bounded * args.soft_cap;
      slopes[i] = 1 - bounded * bounded;
    }
  } else {
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      dots[i] *= args.scale;
      slopes[i] = 1;
    }
  }
  return slopes;
}

// Turns a query's scores for a span of keys into exp(score - offset), or 0 where it cannot see.
__device__ void to_weights(Share& scores, float offset, Range seen, Range keys) {
#pragma unroll
  for (int i = 0; i < kShare; ++i)
    scores[i] = seen.has(keys.begin + share_column() + i) ? __expf(scores[i] - offset) : 0;
}

template <class T, int kSpans>
__global__ void __launch_bounds__(kThreads) attention_forward(TiledAttentionForward args) {
  const Assignment<kSpans> own(args, args.heads);
  const Sequence sequence(args, own.sequence);
  const Range queries = own.queries_of(args, sequence);
  if (queries.begin >= queries.end) return;
  const int kv_head = own.head / (args.heads / args.kv_heads);
  const int query = queries.begin + share_row();
  const Range seen = sequence.keys_seen_by(query);
  const Range all_keys = sequence.keys_seen_by(queries);
  const HeadRows<T> q(args, args.q, own.head, queries);
  const TileProducts<T, kSpans> products(args.head_dim, own.first_column);

  // The softmax runs along, relative to the highest score so far. The sink is its first term.
  float peak = args.sinks ? read(args.sinks + own.head) : kNoScore;
  float mass = args.sinks && share_column() == 0 ? 1 : 0;
  typename TileProducts<T, kSpans>::Sums out;
  for (int first = all_keys.begin; first < all_keys.end; first += kSpan) {
    const Range keys = all_keys.span_from(first);
    Share weights = products.dots(q, {args, args.k, kv_head, keys});
    to_scores(args, weights);
    float higher = peak;
#pragma unroll
    for (int i = 0; i < kShare; ++i)
      higher = seen.has(first + share_column() + i) ? fmaxf(higher, weights[i]) : higher;
    higher = reduce_lanes(higher, 1, kRowThreads, Max());
    const float fading = __expf(peak - higher);
    peak = higher;
    to_weights(weights, peak, seen, keys);
    mass *= fading;
    for (int i = 0; i < kShare; ++i) mass += weights[i];
    if (first > all_keys.begin) products.scale_rows(out, fading);
    products.add(out, q.count, weights, {args, args.v, kv_head, keys});
  }
  mass = reduce_lanes(mass, 1, kRowThreads);
  products.save(out, 1 / mass, args.out, queries, args.heads, own.head);
  if (queries.has(query) && own.first_column + share_column() == 0)
    write(args.log_sum_exp + Index{query} * args.heads + own.head, peak + logf(mass));
}

// The dot product of a head of `out` with its gradient. The whole warp must call it.
template <class T>
__device__ float out_dot_of(const TiledAttentionBackward& args, Range queries, int head) {
  const Index query = queries.begin + share_row();
  float dot = 0;
  for (int column = share_column() / kShare * kPack; query < queries.end && column < args.head_dim;
       column += kRowThreads * kPack) {
    const Values<> out = load<T>(args.out, (query * args.heads + head) * args.head_dim + column);
    const Values<> d_out =
        load<T>(args.d_out.values, query * args.d_out.stride + head * args.head_dim + column);
    for (int i = 0; i < kPack; ++i) dot += out[i] * d_out[i];
  }
  return reduce_lanes(dot, 1, kRowThreads);
}

template <class T, int kSpans>
__global__ void __launch_bounds__(kThreads, 1)
    attention_queries_backward(TiledAttentionBackward args) {
  const Assignment<kSpans> own(args, args.heads);
  const Sequence sequence(args, own.sequence);
  const Range queries = own.queries_of(args, sequence);
  if (queries.begin >= queries.end) return;
  const int kv_head = own.head / (args.heads / args.kv_heads);
  const int query = queries.begin + share_row();
  const Range seen = sequence.keys_seen_by(query);
  const Range all_keys = sequence.keys_seen_by(queries);
  const HeadRows<T> q(args, args.q, own.head, queries);
  const HeadRows<T> d_out(args, args.d_out, own.head, queries);
  const TileProducts<T, kSpans> products(args.head_dim, own.first_column);

  const Index place = Index{query} * args.heads + own.head;
  const float log_sum_exp = queries.has(query) ? read(args.log_sum_exp + place) : 0;
  const float out_dot = out_dot_of<T>(args, queries, own.head);
  if (queries.has(query) && own.first_column + share_column() == 0)
    write(args.out_dots + place, out_dot);

  typename TileProducts<T, kSpans>::Sums d_q;
  for (int first = all_keys.begin; first < all_keys.end; first += kSpan) {
    const Range keys = all_keys.span_from(first);
    const HeadRows<T> k(args, args.k, kv_head, keys);
    Share weights = products.dots(q, k);
    Share d_scores = to_scores(args, weights);
    to_weights(weights, log_sum_exp, seen, keys);
    for (int i = 0; i < kShare; ++i) d_scores[i] *= weights[i];
    const Share d_weights = products.dots(d_out, {args, args.v, kv_head, keys});
    for (int i = 0; i < kShare; ++i) d_scores[i] *= d_weights[i] - out_dot;
    products.add(d_q, q.count, d_scores, k);
  }
  products.save(d_q, args.scale, args.d_q, queries, args.heads, own.head);
}

template <class T, int kSpans>
__global__ void __launch_bounds__(kThreads, 1)
    attention_keys_backward(TiledAttentionBackward args) {
  const Assignment<kSpans> own(args, args.kv_heads);
  const Sequence sequence(args, own.sequence);
  const Range keys = own.keys_of(sequence);
  if (keys.begin >= keys.end) return;
  const int group = args.heads / args.kv_heads;
  const Range all_queries = sequence.queries_that_see(keys);
  const HeadRows<T> k(args, args.k, own.head, keys);
  const HeadRows<T> v(args, args.v, own.head, keys);
  const TileProducts<T, kSpans> products(args.head_dim, own.first_column);

  typename TileProducts<T, kSpans>::Sums d_k;
  typename TileProducts<T, kSpans>::Sums d_v;
  for (int head = own.head * group; head < (own.head + 1) * group; ++head) {
    for (int first = all_queries.begin; first < all_queries.end; first += kSpan) {
      const Range queries = all_queries.span_from(first);
      const int query = first + share_row();
      const Index place = Index{query} * args.heads + head;
      const float log_sum_exp = queries.has(query) ? read(args.log_sum_exp + place) : 0;
      const float out_dot = queries.has(query) ? read(args.out_dots + place) : 0;
      const HeadRows<T> q(args, args.q, head, queries);
      const HeadRows<T> d_out(args, args.d_out, head, queries);

      Share weights = products.dots(q, k);
      Share d_scores = to_scores(args, weights);
      to_weights(weights, log_sum_exp, sequence.keys_seen_by(query), keys);
      for (int i = 0; i < kShare; ++i) d_scores[i] *= weights[i];
      products.template add<true>(d_v, k.count, weights, d_out);
      const Share d_weights = products.dots(d_out, v);
      for (int i = 0; i < kShare; ++i) d_scores[i] *= d_weights[i] - out_dot;
      products.template add<true>(d_k, k.count, d_scores, q);
    }
  }
  products.save(d_k, args.scale, args.d_k, keys, args.kv_heads, own.head);
  products.save(d_v, 1, args.d_v, keys, args.kv_heads, own.head);
}

// Calls `body` with a value of the elements' type, and the spans that a block sums. Narrow heads
// leave registers for more blocks.
template <class Body>
void with_type_and_spans(const Attention& args, const Body& body) {
  with_type(args.element, [&](auto value) {
    if (args.head_dim <= 2 * kSpan) return body(value, std::integral_constant<int, 2>());
    body(value, std::integral_constant<int, 4>());
  });
}

}  // namespace

void launch(const TiledAttentionForward& args, Stream stream) {
  with_type_and_spans(args, [&](auto value, auto spans) {
    using T = decltype(value);
    constexpr int kSpans = decltype(spans)::value;
    start(attention_forward<T, kSpans>,
          Assignment<kSpans>::blocks(args, args.heads, args.most_queries), kThreads, stream, args,
          TileProducts<T, kSpans>::kSharedBytes);
  });
}

void launch(const TiledAttentionBackward& args, Stream stream) {
  with_type_and_spans(args, [&](auto value, auto spans) {
    using T = decltype(value);
    constexpr int kSpans = decltype(spans)::value;
    constexpr int kBytes = TileProducts<T, kSpans>::kSharedBytes;
    start(attention_queries_backward<T, kSpans>,
          Assignment<kSpans>::blocks(args, args.heads, args.most_queries), kThreads, stream, args,
          kBytes);
    start(attention_keys_backward<T, kSpans>,
          Assignment<kSpans>::blocks(args, args.kv_heads, args.most_keys), kThreads, stream, args,
          kBytes);
  });
}

}  // namespace hone::kernels
