#include "worker/ops/paged_attention.h"

#include <ATen/ceil_div.h>

#include "worker/ops/dispatch.h"
#include "worker/ops/transfer.h"

namespace hone::ops {
namespace {

void attend_in_parts(const kernels::PagedAttention& args, const Tensor& like) {
  // About twice what the largest card runs at once. More parts would only be more to join.
  constexpr std::int64_t kEnoughWarps = 8192;
  constexpr int kMostPartKeys = 512;
  int part_keys = kPageTokens;
  while (part_keys < kMostPartKeys &&
         std::int64_t{args.sequences} * args.kv_heads * args.most_keys / part_keys > kEnoughWarps)
    part_keys *= 2;
  const int parts = at::ceil_div(args.most_keys, part_keys);
  const Tensor masses = like.new_empty({args.sequences, args.heads, parts, 2}, at::kFloat);
  const Tensor sums = masses.new_empty({args.sequences, args.heads, parts, args.head_dim});
  launch(kernels::PagedAttentionInParts{args, part_keys, parts, floats_of(masses), floats_of(sums)},
         stream_of(like));
}

Tensor attend_in_place(const Qkv& qkv, const PagedSequences& sequences,
                       const AttentionOptions& options) {
  const Tensor q = qkv.q.contiguous();
  const Tensor sinks = options.sinks ? options.sinks->value.to(at::kFloat) : Tensor();
  const PagedSequences::Tables& tables = sequences.tables(q.device());
  const std::int64_t longest = std::ranges::max(sequences.with_one_query());
  const auto window = static_cast<int>(std::min(options.window, longest));
  Tensor out = q.new_empty({q.size(0), q.size(1) * q.size(2)});
  const kernels::PagedAttention args{.element = element_of(q),
                                     .sequences = static_cast<int>(q.size(0)),
                                     .heads = static_cast<int>(q.size(1)),
                                     .kv_heads = static_cast<int>(qkv.k.size(1)),
                                     .head_dim = static_cast<int>(q.size(2)),
                                     .scale = static_cast<float>(options.scale),
                                     .soft_cap = static_cast<float>(options.soft_cap),
                                     .sinks = floats_of(sinks),
                                     .window = window,
                                     .most_keys = window > 0 ? window : static_cast<int>(longest),
                                     .lengths = tables.lengths.data_ptr<std::int32_t>(),
                                     .first_pages = tables.first_pages.data_ptr<std::int32_t>(),
                                     .pages = tables.pages.data_ptr<std::int32_t>(),
                                     .q = data_of(q),
                                     .k = data_of(qkv.k),
                                     .v = data_of(qkv.v),
                                     .out = data_of(out)};
  if (q.is_cpu()) {
    in_parallel(typeid(args), q.size(0) * q.size(1), q.numel() * args.most_keys,
                [&](kernels::host::Items some) { kernels::host::run(args, some); });
  } else {
    attend_in_parts(args, q);
  }
  return out;
}

}  // namespace

void PagedSequences::add(std::int64_t queries, std::int32_t keys,
                         std::span<const std::int32_t> pages) {
  queries_.push_back(queries);
  lengths_.push_back(keys);
  first_pages_.push_back(static_cast<std::int32_t>(pages_.size()));
  pages_.insert(pages_.end(), pages.begin(), pages.end());
}

std::span<const std::int32_t> PagedSequences::with_one_query() const {
  const auto end = std::ranges::find_if(queries_, [](std::int64_t count) { return count > 1; });
  return std::span(lengths_).first(end - queries_.begin());
}

const PagedSequences::Tables& PagedSequences::tables(at::Device device) const {
  if (!tables_) {
    const Tensors sent = send_together({lengths_, first_pages_, pages_}, device);
    tables_ = {sent[0], sent[1], sent[2]};
  }
  return *tables_;
}

const PagedSequences::Gathered& PagedSequences::gathered(std::int64_t first,
                                                         at::Device device) const {
  if (const auto found = gathered_.find(first); found != gathered_.end()) return found->second;
  std::vector<std::int32_t> query_bounds = {0};
  std::vector<std::int32_t> key_bounds = {0};
  std::vector<std::int32_t> rows;
  for (std::int64_t sequence = first; sequence < size(); ++sequence) {
    for (std::int32_t key = 0; key < lengths_[sequence]; ++key)
      rows.push_back(pages_[first_pages_[sequence] + key / kPageTokens] * kPageTokens +
                     key % kPageTokens);
    query_bounds.push_back(query_bounds.back() + static_cast<std::int32_t>(queries_[sequence]));
    key_bounds.push_back(static_cast<std::int32_t>(rows.size()));
  }
  const Tensors sent = send_together({query_bounds, key_bounds, rows}, device);
  const Sequences sequences{{queries_.begin() + first, queries_.end()},
                            {lengths_.begin() + first, lengths_.end()},
                            sent[0],
                            sent[1]};
  return gathered_[first] = {sequences, sent[2]};
}

// A run of queries does enough arithmetic to pay for a copy of its keys, and so takes the kernels
// of training.
Tensor paged_attention(const KernelPlan& plan, const Qkv& qkv, const PagedSequences& sequences,
                       const AttentionOptions& options) {
  const bool has_kernel = takes(plan, Kernel::kPagedAttention, qkv.q) &&
                          qkv.q.size(2) <= kernels::kLargestHead && !options.bias.table;
  const std::int64_t singles = has_kernel ? std::ssize(sequences.with_one_query()) : 0;
  if (singles == sequences.size()) return attend_in_place(qkv, sequences, options);
  const auto& [others, rows] = sequences.gathered(singles, qkv.q.device());
  const Qkv copied{qkv.q.slice(0, singles), qkv.k.index_select(0, rows),
                   qkv.v.index_select(0, rows)};
  Tensor out = attention(plan, copied, others, options, {});
  if (singles == 0) return out;
  return at::cat(
      {attend_in_place({qkv.q.slice(0, 0, singles), qkv.k, qkv.v}, sequences, options), out});
}

}  // namespace hone::ops
