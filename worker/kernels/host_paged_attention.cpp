// Attention for a generated token, which reads the cache's pages where they lie.
#include "worker/kernels/host_generation.h"
#include "worker/kernels/host_matrices.h"

namespace hone::kernels::host {
namespace {

// One thread's work, a head of a sequence at a time.
template <class T>
class PageReader {
 public:
  explicit PageReader(const PagedAttention& args) : args_(args) {}

  void attend(Index item) {
    const Index sequence = item / args_.heads;
    const Index head = item % args_.heads;
    pages_ = args_.pages + args_.first_pages[sequence];
    column_ = head / (args_.heads / args_.kv_heads) * args_.head_dim;
    end_ = args_.lengths[sequence];
    begin_ = args_.window > 0 ? static_cast<int>(most(end_ - args_.window, 0)) : 0;
    first_ = begin_ / kPack * kPack;

    const Lanes sink = Lanes{} + (args_.sinks ? args_.sinks[head] : -__builtin_inff());
    const float peak = score(item * args_.head_dim, sink);
    Lanes mass{};
    for (int at = 0; at < end_ - first_; at += kPack) {
      const Lanes terms = exp_of(load<float>(weights_.first, at) - peak);
      store<float>(weights_.first, at, terms);
      mass += terms;
    }
    const float share = 1 / (sum_of(mass) + exp_of(sink - peak)[0]);
    int at = 0;
    for (; at + kPack * kPack <= args_.head_dim; at += kPack * kPack) mix<kPack>(item, at, share);
    for (; at < args_.head_dim; at += kPack) mix<1>(item, at, share);
  }

 private:
  Index offset_of(int key) const {
    return (Index{pages_[key / kPageTokens]} * kPageTokens + key % kPageTokens) * stride_ + column_;
  }

  // Leaves the scores from `first_` on in `weights_`, and returns the highest. The rows of a page
  // that the sequence does not have may hold anything.
  float score(Index query, Lanes peaks) {
    for (int key = first_; key < end_; key += kPack) {
      const Index keys = offset_of(key);
      Lanes dots[kPack] = {};
      for (int at = 0; at < args_.head_dim; at += kPack) {
        const Lanes factor = load<T>(args_.q, query + at);
#pragma GCC unroll 8
        for (int i = 0; i < kPack; ++i)
          dots[i] += factor * load<T>(args_.k, keys + i * stride_ + at);
      }
      Lanes scores = sums_of(dots) * args_.scale;
      if (args_.soft_cap > 0) scores = args_.soft_cap * tanh_of(scores / args_.soft_cap);
      const Integers numbers = kLaneNumbers + key;
      scores = (numbers >= begin_) & (numbers < end_) ? scores : Lanes{} - __builtin_inff();
      store<float>(weights_.first, key - first_, scores);
      peaks = scores > peaks ? scores : peaks;
    }
    return largest_of(peaks);
  }

  template <int kPacks>
  void mix(Index item, int first_column, float share) const {
    Lanes sums[kPacks] = {};
    for (int key = begin_; key < end_;) {
      const Index page_end = least(end_, key / kPageTokens * kPageTokens + kPageTokens);
      for (Index values = offset_of(key) + first_column; key < page_end; ++key, values += stride_) {
        const float weight = weights_.first[key - first_];
#pragma GCC unroll 8
        for (int i = 0; i < kPacks; ++i)
          sums[i] += weight * load<T>(args_.v, values + Index{i} * kPack);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kPacks; ++i)
      store<T>(args_.out, item * args_.head_dim + first_column + Index{i} * kPack, sums[i] * share);
  }

  const PagedAttention& args_;
  Index stride_ = Index{args_.kv_heads} * args_.head_dim;
  // It is used as one long row.
  Matrix weights_{args_.most_keys / kTileColumns + 2, kTileColumns};
  const std::int32_t* pages_ = nullptr;
  Index column_ = 0;
  // The keys that the query sees, and the start of the first one's pack.
  int begin_ = 0;
  int end_ = 0;
  int first_ = 0;
};

}  // namespace

[[gnu::flatten]] void run(const PagedAttention& args, Items items) {
  with_type(args.element, [&]<class T>(T) {
    PageReader<T> reader(args);
    for (Index item = items.begin; item < items.end; ++item) reader.attend(item);
  });
}

}  // namespace hone::kernels::host
