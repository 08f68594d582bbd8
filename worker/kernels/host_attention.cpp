// Attention on a CPU, for a whole ragged batch in one call. ATen's takes a sequence at a time, and
// on rows as short as a chat's most of its time goes into the calls and their small products.
//
// A block of queries has all of its scores at once, for just the keys that one of them sees. The
// backward pass makes them again, so nothing is kept for it but q, k and v.
#include "worker/kernels/host_attention.h"

#include "worker/kernels/lanes.h"

namespace hone::kernels::host {
namespace {

// A tile of a product, which fills half of the vector registers.
constexpr int kTileRows = 4;
constexpr int kTileColumns = 2 * kPack;
constexpr int kBlockQueries = 32;

Index round_up(Index count) { return (count + kTileColumns - 1) / kTileColumns * kTileColumns; }
Index least(Index a, Index b) { return a < b ? a : b; }
Index most(Index a, Index b) { return a > b ? a : b; }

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
[[gnu::noinline]] void multiply(View c, View a, View b, Extent extent) {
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

// One head of one sequence, in fp32.
template <class T>
class Head {
 public:
  Head(const Attention& args, Index item)
      : args_(args),
        // A thread's range of items then has sequences of all lengths.
        head_(item / args.sequences),
        kv_head_(head_ / (args.heads / args.kv_heads)),
        first_query_(args.query_bounds[item % args.sequences]),
        first_key_(args.key_bounds[item % args.sequences]),
        queries_(args.query_bounds[item % args.sequences + 1] - first_query_),
        keys_(args.key_bounds[item % args.sequences + 1] - first_key_) {
    read(q_, args.q, first_query_, queries_, head_);
    read(k_, args.k, first_key_, keys_, kv_head_);
    read(v_, args.v, first_key_, keys_, kv_head_);
    transpose(k_transposed_, k_);
  }

  void forward(void* out) const {
    const Matrix result(queries_, width_);
    for (Index first = 0; first < queries_; first += kBlockQueries) {
      const Block block = weigh(first);
      multiply<false>(result.from(first, 0), weights_, v_.from(block.first_key, 0),
                      {block.queries, width_, block.keys});
    }
    write<T>(out, result, first_query_, queries_);
  }

  void backward(const AttentionBackward& args) const {
    const Matrix d_out(queries_, width_);
    read(d_out, args.d_out, first_query_, queries_, head_);
    const Matrix v_transposed(width_, keys_);
    transpose(v_transposed, v_);
    const Matrix d_scores(kBlockQueries, keys_);
    const Matrix d_q(queries_, width_);
    const Matrix d_k(keys_, width_);
    const Matrix d_v(keys_, width_);
    for (Index first = 0; first < queries_; first += kBlockQueries) {
      const auto [queries, first_key, keys] = weigh(first);
      multiply<false>(d_scores, d_out.from(first, 0), v_transposed.from(0, first_key),
                      {queries, keys, width_});
      for (Index row = 0; row < queries; ++row)
        through_softmax(d_scores.at(row, 0), weights_.at(row, 0), keys);
      multiply<false>(d_q.from(first, 0), d_scores, k_.from(first_key, 0), {queries, width_, keys});
      multiply<true>(d_k.from(first_key, 0), d_scores.transposed(), q_.from(first, 0),
                     {keys, width_, queries});
      multiply<true>(d_v.from(first_key, 0), weights_.transposed(), d_out.from(first, 0),
                     {keys, width_, queries});
    }
    write<T>(args.d_q, d_q, first_query_, queries_);
    write<float>(args.d_k, d_k, first_key_, keys_);
    write<float>(args.d_v, d_v, first_key_, keys_);
  }

 private:
  // Some queries, and the run of whole tiles of keys that they see.
  struct Block {
    Index queries;
    Index first_key;
    Index keys;
  };

  Index first_seen(Index query) const {
    return args_.window > 0 ? most(query + keys_ - queries_ + 1 - args_.window, 0) : 0;
  }
  Index end_seen(Index query) const { return args_.causal ? query + keys_ - queries_ + 1 : keys_; }

  // Leaves the block's softmax in `weights_`, from its first key on.
  Block weigh(Index first) const {
    const Index queries = least(kBlockQueries, queries_ - first);
    const Index first_key = first_seen(first) / kTileColumns * kTileColumns;
    const Index keys = round_up(end_seen(first + queries - 1)) - first_key;
    multiply<false>(weights_, q_.from(first, 0), k_transposed_.from(0, first_key),
                    {queries, keys, width_});
    for (Index row = 0; row < queries; ++row) {
      softmax(weights_.at(row, 0), keys, static_cast<int>(first_seen(first + row) - first_key),
              static_cast<int>(end_seen(first + row) - first_key));
    }
    return {queries, first_key, keys};
  }

  // Over the scores from `begin` up to `end`. The others of the row become 0.
  void softmax(float* row, Index count, int begin, int end) const {
    const Lanes lowest = Lanes{} - __builtin_inff();
    Lanes peaks = lowest;
    for (int at = 0; at < count; at += kPack) {
      const Integers keys = kLaneNumbers + at;
      const Lanes scores =
          (keys >= begin) & (keys < end) ? load<float>(row, at) * args_.scale : lowest;
      store<float>(row, at, scores);
      peaks = scores > peaks ? scores : peaks;
    }
    const float peak = largest_of(peaks);
    Lanes mass{};
    for (int at = 0; at < count; at += kPack) {
      const Lanes terms = exp_of(load<float>(row, at) - peak);
      store<float>(row, at, terms);
      mass += terms;
    }
    const float inverse_mass = 1 / sum_of(mass);
    for (int at = 0; at < count; at += kPack)
      store<float>(row, at, load<float>(row, at) * inverse_mass);
  }

  // From the gradient of a row of weights to that of its scores, in place.
  void through_softmax(float* d, const float* weights, Index count) const {
    Lanes dot{};
    for (Index at = 0; at < count; at += kPack)
      dot += load<float>(d, at) * load<float>(weights, at);
    const float along = sum_of(dot);
    for (Index at = 0; at < count; at += kPack)
      store<float>(d, at, (load<float>(d, at) - along) * load<float>(weights, at) * args_.scale);
  }

  void read(View to, Attention::Heads from, Index first, Index tokens, Index head) const {
    for (Index token = 0; token < tokens; ++token) {
      const Index start = (first + token) * from.stride + head * args_.head_dim;
      for (int at = 0; at < args_.head_dim; at += kPack)
        store<float>(to.at(token, 0), at, load<T>(from.values, start + at));
    }
  }

  template <class Stored>
  void write(void* to, View from, Index first, Index tokens) const {
    for (Index token = 0; token < tokens; ++token) {
      const Index start = ((first + token) * args_.heads + head_) * args_.head_dim;
      for (int at = 0; at < args_.head_dim; at += kPack)
        store<Stored>(to, start + at, load<float>(from.at(token, 0), at));
    }
  }

  // Of keys or values, a pack of them at a time.
  void transpose(View to, View from) const {
    for (Index key = 0; key < keys_; key += kPack) {
      for (int column = 0; column < args_.head_dim; ++column) {
        Lanes pack;
#pragma GCC unroll 8
        for (int lane = 0; lane < kPack; ++lane) pack[lane] = *from.at(key + lane, column);
        store<float>(to.at(column, 0), key, pack);
      }
    }
  }

  const Attention& args_;
  Index head_;
  Index kv_head_;
  Index first_query_;
  Index first_key_;
  Index queries_;
  Index keys_;
  Index width_ = round_up(args_.head_dim);
  Matrix q_{queries_, width_};
  Matrix k_{keys_, width_};
  Matrix v_{keys_, width_};
  Matrix k_transposed_{width_, keys_};
  Matrix weights_{kBlockQueries, keys_};
};

}  // namespace

void run(const AttentionForward& args, Items items) {
  for_each_item(args.element, items,
                [&]<class T>(T, Index item) { Head<T>(args, item).forward(args.out); });
}

void run(const AttentionBackward& args, Items items) {
  for_each_item(args.element, items,
                [&]<class T>(T, Index item) { Head<T>(args, item).backward(args); });
}

}  // namespace hone::kernels::host
