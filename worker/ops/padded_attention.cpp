#include "worker/ops/padded_attention.h"

#include <numeric>

#include "worker/kernels/kernels.h"
#include "worker/ops/transfer.h"

namespace hone::ops {

struct Padding {
  struct Group {
    std::int64_t count;
    std::int64_t queries;
    std::int64_t keys;
    // Whether a sequence's first query is past its first key.
    bool continues = false;
  };

  std::vector<Group> groups;
  // The rest are int32 on the device. These give the row that each padded place reads.
  Tensor query_rows;
  Tensor key_rows;
  // Each query's padded place.
  Tensor places;
  // By sequence, in the order of the groups: its keys, and the position of its first query among
  // them.
  Tensor key_counts;
  Tensor first_positions;
};

namespace {

using Indices = std::vector<std::int32_t>;

// A group may have this share more pairs than its sequences do, and on a GPU as many more as a
// launch costs.
constexpr double kMostWaste = 1.25;
constexpr double kFreePairsOnGpu = 1 << 15;
// Finite, so that a padded query that sees nothing gives no NaN.
constexpr float kHidden = -1e30F;

Indices starts_of(const std::vector<std::int64_t>& lengths) {
  Indices starts(lengths.size());
  std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), 0);
  return starts;
}

std::vector<Padding::Group> form_groups(const KernelPlan& plan, const Sequences& sequences,
                                        const Indices& order) {
  std::vector<Padding::Group> groups;
  double pairs = 0;
  for (const std::int32_t index : order) {
    const std::int64_t queries = sequences.query_lengths[index];
    const std::int64_t keys = sequences.key_lengths[index];
    const auto fits = [&](const Padding::Group& group) {
      return (group.count + 1.0) * std::max(group.queries, queries) * group.keys <=
             kMostWaste * (pairs + queries * keys) + (plan.is_cpu ? 0 : kFreePairsOnGpu);
    };
    if (groups.empty() || !fits(groups.back())) {
      groups.push_back({0, 0, keys});
      pairs = 0;
    }
    Padding::Group& group = groups.back();
    group = {group.count + 1, std::max(group.queries, queries), group.keys,
             group.continues || keys != queries};
    pairs += queries * keys;
  }
  // The dropout kernel takes whole packs of scores, and a GPU's products are faster on them.
  const std::int64_t multiple = plan.has(Kernel::kDropout) ? kernels::kPack : 1;
  for (Padding::Group& group : groups)
    group.keys = (group.keys + multiple - 1) / multiple * multiple;
  return groups;
}

Padding pad(const KernelPlan& plan, const Sequences& sequences, at::Device device) {
  Indices order(sequences.query_lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](std::int32_t index) { return sequences.key_lengths[index]; });
  const Indices query_starts = starts_of(sequences.query_lengths);
  const Indices key_starts = starts_of(sequences.key_lengths);
  const std::vector<Padding::Group> groups = form_groups(plan, sequences, order);

  Indices query_rows;
  Indices key_rows;
  Indices places(query_starts.back() + sequences.query_lengths.back());
  Indices key_counts;
  Indices first_positions;
  for (auto next = order.begin(); const Padding::Group& group : groups) {
    for (const std::int32_t index :
         std::span(std::exchange(next, next + group.count), group.count)) {
      const std::int64_t queries = sequences.query_lengths[index];
      const std::int64_t keys = sequences.key_lengths[index];
      std::iota(&places[query_starts[index]], &places[query_starts[index]] + queries,
                query_rows.size());
      // Padding repeats the last row.
      for (std::int64_t i = 0; i < group.queries; ++i)
        query_rows.push_back(query_starts[index] + std::min(i, queries - 1));
      for (std::int64_t i = 0; i < group.keys; ++i)
        key_rows.push_back(key_starts[index] + std::min(i, keys - 1));
      key_counts.push_back(keys);
      first_positions.push_back(keys - queries);
    }
  }
  const Tensors sent =
      send_together({query_rows, key_rows, places, key_counts, first_positions}, device);
  return {groups, sent[0], sent[1], sent[2], sent[3], sent[4]};
}

// Near distances have a bucket each, and farther ones share buckets that widen by a fixed factor.
// Without a causal mask, the keys after a query have half of the buckets.
Tensor bucket_of(const Tensor& ahead, const AttentionOptions& options) {
  const std::int64_t count = options.bias.table->value.size(0) / (options.causal ? 1 : 2);
  const std::int64_t exact = count / 2;
  const Tensor distance = options.causal ? ahead.neg().clamp_min(0) : ahead.abs();
  const Tensor share = (distance.clamp_min(exact).to(at::kFloat) / exact).log() /
                       std::log(static_cast<double>(options.bias.farthest) / exact);
  const Tensor far = ((share * (count - exact)).to(at::kInt) + exact).clamp_max(count - 1);
  const Tensor bucket = at::where(distance < exact, distance, far);
  return options.causal ? bucket : bucket + ahead.gt(0).to(at::kInt) * count;
}

// What is added to a group's scores, which are [sequences, heads, queries, keys].
Tensors offsets_for(const Padding::Group& group, const Tensor& key_counts,
                    const Tensor& first_positions, const AttentionOptions& options) {
  const Tensor keys = at::arange(group.keys, key_counts.options());
  Tensor ahead =
      (keys - at::arange(group.queries, keys.options()).unsqueeze(1)).view({1, 1, -1, group.keys});
  if (group.continues) ahead = ahead - first_positions.view({-1, 1, 1, 1});
  // A causal mask also hides the padding from every query that is not padding itself.
  Tensor hidden = options.causal ? ahead.gt(0) : keys.ge(key_counts.view({-1, 1, 1, 1}));
  if (options.window > 0) hidden = hidden | ahead.abs().ge(options.window);
  Tensors offsets = {hidden.to(at::kFloat) * kHidden};
  if (!options.bias.table) return offsets;
  const Tensor by_head = tracked(*options.bias.table).to(at::kFloat).t();
  const Tensor bias = by_head.index_select(1, bucket_of(ahead, options).view(-1));
  offsets.push_back(bias.view({by_head.size(0), -1, group.queries, group.keys}).transpose(0, 1));
  return offsets;
}

// Each head of a query has a key of its own, so its mask does not depend on the padding.
Tensor drop(const KernelPlan& plan, const Tensor& weights, const Dropout& where,
            const Tensor& query_keys) {
  if (!where.applies(query_keys)) return weights;
  constexpr std::int32_t kSpread = 0x3c6ef35f;
  const Tensor heads = at::arange(weights.size(1), query_keys.options()) * kSpread;
  const Tensor row_keys = query_keys.view({weights.size(0), 1, -1}) + heads.unsqueeze(1);
  return dropout(plan, weights.flatten(0, 2), where, row_keys.view(-1)).view(weights.sizes());
}

// Over the keys of scores that are [sequences, heads, queries, keys].
Tensor softmax_with(const Weight* sinks, const Tensor& scores) {
  if (!sinks) return scores.softmax(-1);
  const Tensor column =
      tracked(*sinks).to(at::kFloat).view({1, -1, 1, 1}).expand_as(scores.slice(-1, 0, 1));
  return at::cat({scores, column}, -1).softmax(-1).slice(-1, 0, -1);
}

// Each of `padded` is [sequences * length, its heads, head_dim], and so is the result.
Tensor attend(const KernelPlan& plan, const Qkv& padded, const Padding::Group& group,
              const Tensors& offsets, const AttentionOptions& options, const Tensor& query_keys) {
  const std::int64_t heads = padded.q.size(1);
  const std::int64_t kv_heads = padded.k.size(1);
  // The heads that share keys become further queries of those keys. A view would keep all the
  // groups' rows for the backward pass.
  const auto by_key_head = [&](const Tensor& x, bool in_fp32) {
    const Tensor wide = in_fp32 ? x.to(at::kFloat) : x;
    return wide.unflatten(0, {group.count, -1})
        .transpose(1, 2)
        .contiguous()
        .view({group.count * kv_heads, -1, x.size(2)});
  };
  const Tensor v = by_key_head(padded.v, plan.is_cpu);
  // In half precision, unscaled scores would overflow or lose their small differences.
  Tensor scores = at::bmm(by_key_head(padded.q, true), by_key_head(padded.k, true).mT())
                      .view({group.count, heads, group.queries, group.keys});
  const double cap = options.soft_cap;
  if (cap > 0) scores = (scores * (options.scale / cap)).tanh();
  scores = at::add(offsets.front(), scores, cap > 0 ? cap : options.scale);
  if (offsets.size() > 1) scores.add_(offsets.back());
  const Tensor weights = drop(plan, softmax_with(options.sinks, scores).to(v.scalar_type()),
                              options.dropout, query_keys);
  const Tensor out = at::bmm(weights.reshape({v.size(0), -1, group.keys}), v);
  return out.view({group.count, heads, group.queries, -1})
      .transpose(1, 2)
      .flatten(0, 1)
      .to(padded.q.scalar_type());
}

}  // namespace

Tensor padded_attention(const KernelPlan& plan, const Qkv& qkv, const Sequences& sequences,
                        const AttentionOptions& options, const Tensor& token_keys) {
  if (!sequences.padding)
    sequences.padding = std::make_shared<Padding>(pad(plan, sequences, qkv.q.device()));
  const Padding& padding = *sequences.padding;
  std::vector<std::int64_t> counts;
  std::vector<std::int64_t> queries;
  std::vector<std::int64_t> keys;
  for (const Padding::Group& group : padding.groups) {
    counts.push_back(group.count);
    queries.push_back(group.count * group.queries);
    keys.push_back(group.count * group.keys);
  }
  const auto gather = [](const Tensor& x, const Tensor& rows,
                         const std::vector<std::int64_t>& sizes) {
    return x.defined() ? x.index_select(0, rows).split_with_sizes(sizes) : Tensors(sizes.size());
  };
  const Tensors q = gather(qkv.q, padding.query_rows, queries);
  const Tensors k = gather(qkv.k, padding.key_rows, keys);
  const Tensors v = gather(qkv.v, padding.key_rows, keys);
  const Tensors query_keys = gather(token_keys, padding.query_rows, queries);
  const Tensors key_counts = padding.key_counts.split_with_sizes(counts);
  const Tensors first_positions = padding.first_positions.split_with_sizes(counts);

  Tensors outputs;
  for (std::size_t i = 0; const Padding::Group& group : padding.groups) {
    const Tensors offsets = offsets_for(group, key_counts[i], first_positions[i], options);
    outputs.push_back(attend(plan, {q[i], k[i], v[i]}, group, offsets, options, query_keys[i]));
    ++i;
  }
  return at::cat(outputs).flatten(1).index_select(0, padding.places);
}

}  // namespace hone::ops
