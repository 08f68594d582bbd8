#include "worker/ops/attention.h"

#include "worker/ops/dispatch.h"
#include "worker/ops/padded_attention.h"

namespace hone::ops {
namespace {

bool suits_flash(const Tensor& q) {
  return q.is_cuda() && has_kernels_for(q) && q.scalar_type() != at::kFloat && q.size(2) <= 256;
}

// [queries, keys], true where the query sees the key.
Tensor visibility(std::int64_t length, std::int64_t window, at::Device device) {
  return at::ones({length, length}, at::TensorOptions(device).dtype(at::kBool))
      .tril()
      .triu(1 - window);
}

// From [tokens, its heads, head_dim] to [1, heads, tokens, head_dim].
Tensor by_head(const Tensor& x, std::int64_t heads) {
  const Tensor wide = x.is_cpu() ? x.to(at::kFloat) : x;
  const Tensor repeated = wide.unsqueeze(2).expand({-1, -1, heads / x.size(1), -1}).flatten(1, 2);
  return repeated.transpose(0, 1).unsqueeze(0);
}

Tensor attend_one(const Qkv& sequence, const AttentionOptions& options) {
  const std::int64_t heads = sequence.q.size(1);
  const std::int64_t length = sequence.q.size(0);
  const bool slides = options.window > 0 && options.window < length;
  const Tensor out = at::scaled_dot_product_attention(
      by_head(sequence.q, heads), by_head(sequence.k, heads), by_head(sequence.v, heads),
      slides ? std::optional(visibility(length, options.window, sequence.q.device()))
             : std::nullopt,
      0, options.causal && !slides, options.scale);
  return out.squeeze(0).transpose(0, 1).to(sequence.q.scalar_type());
}

// One call for the whole batch.
Tensor flash_attention(const Qkv& qkv, const Sequences& sequences,
                       const AttentionOptions& options) {
  // The window counts the keys before the query's own; -1 is no limit.
  const std::optional<std::int64_t> before = options.window - 1;
  const std::optional<std::int64_t> after = options.causal ? 0 : -1;
  const auto result = at::_flash_attention_forward(
      qkv.q, qkv.k, qkv.v, sequences.query_bounds, sequences.key_bounds,
      std::ranges::max(sequences.query_lengths), std::ranges::max(sequences.key_lengths),
      /*dropout_p=*/0, options.causal, /*return_debug_mask=*/false,
      std::optional<double>(options.scale), before, after);
  return std::get<0>(result).flatten(1);
}

// cuDNN builds a plan for each shape, which takes longer than a step, so it gets only round
// lengths. Its backward pass cannot be made repeatable.
bool suits_dense(const Tensor& q, const Sequences& sequences, const AttentionOptions& options) {
  const auto [shortest, longest] = std::ranges::minmax(sequences.query_lengths);
  return experiments().dense_attention && options.causal && !is_plain() &&
         (q.is_cpu() || suits_flash(q)) && shortest == longest && longest % 64 == 0 &&
         q.size(2) <= 128 && (options.window == 0 || options.window >= longest) &&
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
  // Flash attention has no bias, and its own dropout depends on a token's place in the batch.
  if (!sequences.key_rows.empty() || options.dropout.applies(token_keys) || options.bias.table)
    return padded_attention(qkv, sequences, options, token_keys);
  if (suits_dense(qkv.q, sequences, options)) return dense_attention(qkv, sequences, options.scale);
  if (suits_flash(qkv.q)) return flash_attention(qkv, sequences, options);

  const Tensors q = qkv.q.split_with_sizes(sequences.query_lengths);
  const Tensors k = qkv.k.split_with_sizes(sequences.key_lengths);
  const Tensors v = qkv.v.split_with_sizes(sequences.key_lengths);
  Tensors outputs;
  for (std::size_t i = 0; i < q.size(); ++i)
    outputs.push_back(attend_one({q[i], k[i], v[i]}, options));
  return at::cat(outputs).flatten(1);
}

}  // namespace hone::ops
