// Attention over keys and values that lie in the pages of a cache. It has no backward pass.
#pragma once

#include <map>

#include "worker/kernels/paged_attention.h"
#include "worker/ops/attention.h"

namespace hone::ops {

using kernels::kPageTokens;

// The sequences of one pass. What the device needs of them is sent by the first layer that asks.
class PagedSequences {
 public:
  // For the kernel, as int32.
  struct Tables {
    Tensor lengths;
    Tensor first_pages;
    Tensor pages;
  };
  // For attention on a copy of the keys: the cache's rows to copy, sequence after sequence.
  struct Gathered {
    Sequences sequences;
    Tensor rows;
  };

  // Those with one query should come first, as only those take the kernel.
  void add(std::int64_t queries, std::int32_t keys, std::span<const std::int32_t> pages);

  std::int64_t size() const { return std::ssize(queries_); }
  // The keys of each of those first sequences.
  std::span<const std::int32_t> with_one_query() const;
  const Tables& tables(at::Device device) const;
  // Of the sequences from `first` on.
  const Gathered& gathered(std::int64_t first, at::Device device) const;

 private:
  std::vector<std::int64_t> queries_;
  std::vector<std::int32_t> lengths_;
  std::vector<std::int32_t> first_pages_;
  std::vector<std::int32_t> pages_;
  mutable std::optional<Tables> tables_;
  mutable std::map<std::int64_t, Gathered> gathered_;
};

// As `attention`, where `qkv.k` and `qkv.v` are the whole cache, in whole pages.
Tensor paged_attention(const KernelPlan& plan, const Qkv& qkv, const PagedSequences& sequences,
                       const AttentionOptions& options);

}  // namespace hone::ops
