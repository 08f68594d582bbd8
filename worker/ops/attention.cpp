#include "worker/ops/attention.h"

#include "worker/ops/dispatch.h"

namespace hone::ops {
namespace {

bool suits_flash(const Tensor& q) {
  return q.is_cuda() && has_kernels_for(q) && q.scalar_type() != at::kFloat && q.size(2) <= 256;
}

// [queries, keys], true where the query sees the key.
Tensor visibility(std::int64_t queries, std::int64_t keys, std::int64_t window, at::Device device) {
  const Tensor causal =
      at::ones({queries, keys}, at::TensorOptions(device).dtype(at::kBool)).tril(keys - queries);
  return window > 0 ? causal.triu(keys - queries - window + 1) : causal;
}

// From [tokens, its heads, head_dim] to [1, heads, tokens, head_dim].
Tensor by_head(const Tensor& x, std::int64_t heads) {
  const Tensor wide = x.is_cpu() ? x.to(at::kFloat) : x;
  const Tensor repeated = wide.unsqueeze(2).expand({-1, -1, heads / x.size(1), -1}).flatten(1, 2);
  return repeated.transpose(0, 1).unsqueeze(0);
}

Tensor attend_with_dropout(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& visible,
                           const AttentionOptions& options, const Tensor& token_keys) {
  const Tensor scores = at::matmul(q.to(at::kFloat), k.to(at::kFloat).mT()) * options.scale;
  const Tensor weights = scores.masked_fill(visible.logical_not(), -INFINITY).softmax(-1);
  const Tensor by_token = weights.squeeze(0).transpose(0, 1);
  const Tensor kept = dropout(by_token.flatten(1), options.dropout, token_keys);
  return at::matmul(kept.view(by_token.sizes()).transpose(0, 1).unsqueeze(0).to(v.scalar_type()),
                    v);
}

Tensor attend_one(const Qkv& sequence, const AttentionOptions& options, const Tensor& token_keys) {
  const std::int64_t heads = sequence.q.size(1);
  const std::int64_t queries = sequence.q.size(0);
  const std::int64_t keys = sequence.k.size(0);
  const Tensor q = by_head(sequence.q, heads);
  const Tensor k = by_head(sequence.k, heads);
  const Tensor v = by_head(sequence.v, heads);
  const auto visible = [&] { return visibility(queries, keys, options.window, q.device()); };

  Tensor out;
  if (options.dropout.applies(token_keys)) {
    out = attend_with_dropout(q, k, v, visible(), options, token_keys);
  } else if ((options.window > 0 && options.window < keys) || (queries > 1 && queries != keys)) {
    out = at::scaled_dot_product_attention(q, k, v, visible(), 0, false, options.scale);
  } else {
    out = at::scaled_dot_product_attention(q, k, v, {}, 0, queries > 1, options.scale);
  }
  return out.squeeze(0).transpose(0, 1).to(sequence.q.scalar_type());
}

// One call for the whole batch.
Tensor flash_attention(const Qkv& qkv, const Sequences& sequences,
                       const AttentionOptions& options) {
  const std::int64_t longest = std::ranges::max(sequences.query_lengths);
  // The window counts the keys before the query's own; -1 is no limit.
  const std::optional<std::int64_t> before = options.window - 1;
  const std::optional<std::int64_t> after = 0;
  const auto result = at::_flash_attention_forward(
      qkv.q, qkv.k, qkv.v, sequences.query_bounds, sequences.query_bounds, longest, longest,
      /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false,
      std::optional<double>(options.scale), before, after);
  return std::get<0>(result).flatten(1);
}

// cuDNN builds a plan for each shape, which takes longer than a step, so it gets only round
// lengths. Its backward pass cannot be made repeatable.
bool suits_dense(const Tensor& q, const Sequences& sequences, const AttentionOptions& options) {
  const auto [shortest, longest] = std::ranges::minmax(sequences.query_lengths);
  return experiments().dense_attention && !is_plain() && (q.is_cpu() || suits_flash(q)) &&
         shortest == longest && longest % 64 == 0 && q.size(2) <= 128 &&
         (options.window == 0 || options.window >= longest) &&
         !at::globalContext().deterministicAlgorithms();
}

// Equally long sequences, seen as [sequences, heads, length, head_dim] without a copy.
Tensor dense_attention(const Qkv& qkv, const Sequences& sequences, double scale) {
  const auto dense = [&](const Tensor& x) {
    const Tensor wide = x.is_cpu() ? x.to(at::kFloat) : x;
    return wide.unflatten(0, {std::ssize(sequences.query_lengths), -1}).transpose(1, 2);
  };
  const auto [q, k, v] = std::tuple(dense(qkv.q), dense(qkv.k), dense(qkv.v));
  const Tensor out = q.is_cpu()
                         ? at::scaled_dot_product_attention(q, k, v, {}, 0, /*is_causal=*/true,
                                                            scale, /*enable_gqa=*/true)
                         : std::get<0>(at::_scaled_dot_product_cudnn_attention(
                               q, k, v, {}, /*compute_log_sumexp=*/true, 0,
                               /*is_causal=*/true, false, scale));
  return out.transpose(1, 2).reshape({qkv.q.size(0), -1}).to(qkv.q.scalar_type());
}

}  // namespace

Tensor attention(const Qkv& qkv, const Sequences& sequences, const AttentionOptions& options,
                 const Tensor& token_keys) {
  const bool cached = !sequences.keys.empty();
  // Flash attention's own dropout depends on a token's place in the batch.
  if (!cached && !options.dropout.applies(token_keys)) {
    if (suits_dense(qkv.q, sequences, options))
      return dense_attention(qkv, sequences, options.scale);
    if (suits_flash(qkv.q)) return flash_attention(qkv, sequences, options);
  }

  const auto split_queries = [&](const Tensor& x) {
    return x.defined() ? x.split_with_sizes(sequences.query_lengths)
                       : Tensors(sequences.query_lengths.size());
  };
  const auto split_keys = [&](const Tensor& x) {
    if (!cached) return split_queries(x);
    Tensors parts;
    for (const auto& keys : sequences.keys) parts.push_back(x.narrow(0, keys.start, keys.length));
    return parts;
  };
  const Tensors q = split_queries(qkv.q);
  const Tensors k = split_keys(qkv.k);
  const Tensors v = split_keys(qkv.v);
  const Tensors keys_of_tokens = split_queries(token_keys);
  Tensors outputs;
  for (std::size_t i = 0; i < q.size(); ++i) {
    outputs.push_back(attend_one({q[i], k[i], v[i]}, options, keys_of_tokens[i]));
  }
  return at::cat(outputs).flatten(1);
}

}  // namespace hone::ops
