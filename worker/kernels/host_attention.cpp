// Attention on a CPU, for a whole ragged batch in one call. ATen's takes a sequence at a time, and
// on rows as short as a chat's most of its time goes into the calls and their small products.
//
// A block of queries has all of its scores at once, for just the keys that one of them sees. The
// backward pass makes them again, so nothing is kept for it but q, k and v.
//
// Sequences that share a prefix follow each other, so the keys and their gradients are a stack: a
// sequence pushes its own, and a key's gradient is written once, when no later sequence has it.
#include "worker/kernels/host_attention.h"

#include "worker/kernels/host_matrices.h"

namespace hone::kernels::host {
namespace {

constexpr int kBlockQueries = 32;

// A cap multiplies its error, so near 0 it is a continued fraction, where nothing cancels.
Lanes precise_tanh(Lanes x) {
  const Lanes square = x * x;
  const Lanes near = x * ((square + 105) * square + 945) / ((15 * square + 420) * square + 945);
  return square < 0.5F ? near : 1 - 2 / (exp_of(2 * x) + 1);
}

// One thread's work, a head of a sequence at a time and in fp32. Its matrices serve them all.
template <class T, class Args>
class Attender {
 public:
  explicit Attender(const Args& args) : args_(args) {}

  // A range of items has sequences of all lengths. Taken sequence by sequence, the heads that share
  // keys follow each other, and those are read once.
  void run(Items items) {
    for (Index first = 0, end = 0; first < args_.sequences; first = end) {
      for (++end; shared_by(end) > 0;) ++end;
      Index kv_head = -1;
      for (head_ = 0; head_ < args_.heads; ++head_) {
        const Index item = head_ * args_.sequences + first;
        if (item < items.begin || item >= items.end) continue;
        const Index own = head_ / (args_.heads / args_.kv_heads);
        for (Index sequence = first; sequence < end; ++sequence) {
          go_to(sequence);
          if (own != kv_head || end > first + 1) read_keys(own);
          if constexpr (kBackward) {
            args_.d_sinks[item + sequence - first] = backward();
            write_key_gradients(shared_by(sequence + 1));
          } else {
            forward();
          }
        }
        kv_head = own;
      }
    }
  }

 private:
  static constexpr bool kBackward = std::is_same_v<Args, AttentionBackward>;

  // Some queries, and the run of whole tiles of keys that they see.
  struct Block {
    Index queries;
    Index first_key;
    Index keys;
  };

  // The keys that a sequence has in common with the one before it.
  Index shared_by(Index sequence) const {
    if (!args_.path_rows || sequence == args_.sequences) return 0;
    const auto length = [&](const std::int32_t* bounds) {
      return bounds[sequence + 1] - bounds[sequence];
    };
    return length(args_.key_bounds) - length(args_.query_bounds);
  }

  void go_to(Index sequence) {
    first_query_ = args_.query_bounds[sequence];
    first_key_ = args_.key_bounds[sequence];
    queries_ = args_.query_bounds[sequence + 1] - first_query_;
    keys_ = args_.key_bounds[sequence + 1] - first_key_;
    shared_ = shared_by(sequence);
  }

  Index row_of(Index key) const {
    return args_.path_rows ? args_.path_rows[first_key_ + key] : first_key_ + key;
  }

  void read_keys(Index kv_head) {
    read(k_, args_.k, row_of(shared_), keys_ - shared_, kv_head, shared_);
    read(v_, args_.v, row_of(shared_), keys_ - shared_, kv_head, shared_);
    const Index from = shared_ / kPack * kPack;
    const auto turn = [&](View to, View rows) {
      transpose(to.from(0, from), rows.from(from, 0), round_up(keys_) - from, args_.head_dim);
    };
    turn(k_transposed_, k_);
    if (kBackward) turn(v_transposed_, v_);
  }

  void write_key_gradients(Index first) {
    for (Index key = first; key < keys_; ++key) {
      write<float>(args_.d_k, d_k_.from(key, 0), row_of(key), 1);
      write<float>(args_.d_v, d_v_.from(key, 0), row_of(key), 1);
    }
  }

  void forward() {
    for (Index first = 0; first < queries_; first += kBlockQueries) {
      const auto [queries, first_key, keys] = weigh(first);
      multiply<false>(result_, weights_, v_.from(first_key, 0), {queries, width_, keys});
      write<T>(args_.out, result_, first_query_ + first, queries);
    }
  }

  // Returns the sink's gradient.
  float backward() {
    clear(d_k_, shared_, round_up(keys_));
    clear(d_v_, shared_, round_up(keys_));
    float d_sink = 0;
    for (Index first = 0; first < queries_; first += kBlockQueries) {
      const auto [queries, first_key, keys] = weigh(first);
      read(d_out_, args_.d_out, first_query_ + first, queries, head_);
      multiply<false>(d_scores_, d_out_, v_transposed_.from(0, first_key), {queries, keys, width_});
      for (Index row = 0; row < queries; ++row) d_sink += through_softmax(row, keys);
      multiply<false>(result_, d_scores_, k_.from(first_key, 0), {queries, width_, keys});
      write<T>(args_.d_q, result_, first_query_ + first, queries);
      multiply<true>(d_k_.from(first_key, 0), d_scores_.transposed(), q_, {keys, width_, queries});
      multiply<true>(d_v_.from(first_key, 0), weights_.transposed(), d_out_,
                     {keys, width_, queries});
    }
    return d_sink;
  }

  Index first_seen(Index query) const {
    return args_.window > 0 ? most(query + keys_ - queries_ + 1 - args_.window, 0) : 0;
  }
  Index end_seen(Index query) const {
    const Index own = query + keys_ - queries_;
    if (args_.causal) return own + 1;
    return args_.window > 0 ? least(own + args_.window, keys_) : keys_;
  }

  // Leaves the block's queries in `q_`, and their softmax in `weights_`, from its first key on.
  Block weigh(Index first) {
    const Index queries = least(kBlockQueries, queries_ - first);
    const Index first_key = first_seen(first) / kTileColumns * kTileColumns;
    const Index keys = round_up(end_seen(first + queries - 1)) - first_key;
    read(q_, args_.q, first_query_ + first, queries, head_);
    multiply<false>(weights_, q_, k_transposed_.from(0, first_key), {queries, keys, width_});
    for (Index row = 0; row < queries; ++row) {
      if (args_.soft_cap > 0) cap(row, keys);
      sink_weights_[row] =
          softmax(weights_.at(row, 0), keys, static_cast<int>(first_seen(first + row) - first_key),
                  static_cast<int>(end_seen(first + row) - first_key));
    }
    return {queries, first_key, keys};
  }

  // Leaves a row of scores as shares of the cap, and their derivatives in `slopes_`.
  void cap(Index row, Index count) {
    for (Index at = 0; at < count; at += kPack) {
      const Lanes shares =
          precise_tanh(load<float>(weights_.at(row, 0), at) * (args_.scale / args_.soft_cap));
      store<float>(weights_.at(row, 0), at, shares);
      if (kBackward) store<float>(slopes_.at(row, 0), at, 1 - shares * shares);
    }
  }

  // Over the scores from `begin` up to `end`. The others of the row become 0. Returns the weight
  // that goes to the sink.
  float softmax(float* row, Index count, int begin, int end) const {
    const float factor = args_.soft_cap > 0 ? args_.soft_cap : args_.scale;
    const Lanes lowest = Lanes{} - __builtin_inff();
    const Lanes sink = args_.sinks ? Lanes{} + args_.sinks[head_] : lowest;
    Lanes peaks = sink;
    for (int at = 0; at < count; at += kPack) {
      const Integers keys = kLaneNumbers + at;
      const Lanes scores = (keys >= begin) & (keys < end) ? load<float>(row, at) * factor : lowest;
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
    const float sunk = args_.sinks ? exp_of(sink - peak)[0] : 0;
    const float inverse_mass = 1 / (sum_of(mass) + sunk);
    for (int at = 0; at < count; at += kPack)
      store<float>(row, at, load<float>(row, at) * inverse_mass);
    return sunk * inverse_mass;
  }

  // From the gradient of a row of weights to that of its scores, in place. Returns the sink's.
  float through_softmax(Index row, Index count) {
    float* d = d_scores_.at(row, 0);
    const float* weights = weights_.at(row, 0);
    Lanes dot{};
    for (Index at = 0; at < count; at += kPack)
      dot += load<float>(d, at) * load<float>(weights, at);
    const float along = sum_of(dot);
    const float scale = args_.scale;
    const float* slopes = args_.soft_cap > 0 ? slopes_.at(row, 0) : nullptr;
    for (Index at = 0; at < count; at += kPack) {
      const Lanes uncapped = (load<float>(d, at) - along) * load<float>(weights, at) * scale;
      store<float>(d, at, slopes ? uncapped * load<float>(slopes, at) : uncapped);
    }
    return -along * sink_weights_[row];
  }

  static void clear(View matrix, Index begin, Index end) {
    std::memset(matrix.at(begin, 0), 0, (end - begin) * matrix.row_step * sizeof(float));
  }

  // The rest of the last tile is cleared, so that no sequence's values reach another's.
  void read(View to, Attention::Heads from, Index first, Index tokens, Index head,
            Index into = 0) const {
    const int head_dim = args_.head_dim;
    for (Index token = 0; token < tokens; ++token) {
      const Index start = (first + token) * from.stride + head * head_dim;
      for (int at = 0; at < head_dim; at += kPack)
        store<float>(to.at(into + token, 0), at, load<T>(from.values, start + at));
    }
    clear(to, into + tokens, round_up(into + tokens));
  }

  template <class Stored>
  void write(void* to, View from, Index first, Index tokens) const {
    const int head_dim = args_.head_dim;
    for (Index token = 0; token < tokens; ++token) {
      const Index start = ((first + token) * args_.heads + head_) * head_dim;
      for (int at = 0; at < head_dim; at += kPack)
        store<Stored>(to, start + at, load<float>(from.at(token, 0), at));
    }
  }

  const Args& args_;
  Index head_ = 0;
  Index first_query_ = 0;
  Index first_key_ = 0;
  Index queries_ = 0;
  Index keys_ = 0;
  Index shared_ = 0;

  Index width_ = round_up(args_.head_dim);
  Index most_keys_ = args_.most_keys;
  Matrix k_{most_keys_, width_};
  Matrix v_{most_keys_, width_};
  Matrix k_transposed_{width_, most_keys_};
  // Of a block of queries.
  Matrix q_{kBlockQueries, width_};
  Matrix weights_{kBlockQueries, most_keys_};
  Matrix result_{kBlockQueries, width_};
  float sink_weights_[kBlockQueries] = {};

  // The rest are for the backward pass.
  Index backward_keys_ = kBackward ? most_keys_ : 0;
  Matrix v_transposed_{width_, backward_keys_};
  Matrix d_k_{backward_keys_, width_};
  Matrix d_v_{backward_keys_, width_};
  Matrix d_out_{kBlockQueries, width_};
  Matrix d_scores_{kBlockQueries, backward_keys_};
  Matrix slopes_{kBlockQueries, backward_keys_};
};

template <class Args>
[[gnu::flatten]] void run_attender(const Args& args, Items items) {
  with_type(args.element, [&]<class T>(T) { Attender<T, Args>(args).run(items); });
}

}  // namespace

void run(const AttentionForward& args, Items items) { run_attender(args, items); }
void run(const AttentionBackward& args, Items items) { run_attender(args, items); }

}  // namespace hone::kernels::host
