#include "worker/ops/attention.h"

#include "worker/ops/attention_kernels.h"
#include "worker/ops/dispatch.h"
#include "worker/ops/padded_attention.h"

namespace hone::ops {
namespace {

std::int64_t longest(const std::vector<std::int64_t>& lengths) { return std::ranges::max(lengths); }

bool slides(const AttentionOptions& options, std::int64_t keys) {
  return options.window > 0 && options.window < keys;
}

// [queries, keys], true where the query sees the key.
Tensor visibility(const Qkv& sequence, const AttentionOptions& options) {
  const std::int64_t keys = sequence.k.size(0);
  const std::int64_t shift = keys - sequence.q.size(0);
  const std::int64_t reach = options.window > 0 ? options.window - 1 : keys;
  const bool sees_later = options.beyond != AttentionOptions::Beyond::kNothing;
  Tensor seen = sequence.q.new_ones({sequence.q.size(0), keys}, at::kBool)
                    .tril(shift + (options.causal ? 0
                                   : sees_later   ? keys
                                                  : reach))
                    .triu(shift - reach);
  if (options.beyond == AttentionOptions::Beyond::kQueries) seen.slice(1, shift).fill_(true);
  return seen;
}

// From [tokens, its heads, head_dim] to [1, tokens, heads, head_dim].
Tensor with_heads(const Tensor& x, std::int64_t heads) {
  return x.unsqueeze(2).expand({-1, -1, heads / x.size(1), -1}).flatten(1, 2).unsqueeze(0);
}

Tensor attend_one(const KernelPlan& plan, const Qkv& sequence, const AttentionOptions& options) {
  const std::int64_t keys = sequence.k.size(0);
  const auto by_head = [&](const Tensor& x) {
    return with_heads(plan.is_cpu ? x.to(at::kFloat) : x, sequence.q.size(1)).transpose(1, 2);
  };
  const bool is_masked = slides(options, keys) || (options.causal && keys > sequence.q.size(0));
  const Tensor out = at::scaled_dot_product_attention(
      by_head(sequence.q), by_head(sequence.k), by_head(sequence.v),
      is_masked ? std::optional(visibility(sequence, options)) : std::nullopt, 0,
      options.causal && !is_masked, options.scale);
  return out.squeeze(0).transpose(0, 1).to(sequence.q.scalar_type());
}

Tensor attend_each(const KernelPlan& plan, const Qkv& qkv, const Sequences& sequences,
                   const AttentionOptions& options) {
  const Tensors q = qkv.q.split_with_sizes(sequences.query_lengths);
  const Tensors k = qkv.k.split_with_sizes(sequences.key_lengths);
  const Tensors v = qkv.v.split_with_sizes(sequences.key_lengths);
  Tensors outputs;
  for (std::size_t i = 0; i < q.size(); ++i)
    outputs.push_back(attend_one(plan, {q[i], k[i], v[i]}, options));
  return at::cat(outputs).flatten(1);
}

// One call for the whole batch.
//
// A sink only adds a term to the softmax's denominator, so it shrinks the output by a factor that
// the log-sum-exp gives. The backward pass takes the softmax from the log-sum-exp and the output
// that it is handed, so it is right once both count the sink.
//
// It takes each sequence's keys as one run of rows, so shared ones are gathered for either pass.
Tensor flash_attention(const KernelPlan& plan, const Qkv& qkv, const Sequences& sequences,
                       const AttentionOptions& options) {
  const std::optional<double> scale = options.scale;
  const bool causal = options.causal;
  // The window counts the keys before the query's own; -1 is no limit.
  const std::optional<std::int64_t> before = options.window - 1;
  const std::optional<std::int64_t> after = causal ? 0 : *before;
  const Tensor query_bounds = sequences.query_bounds;
  const Tensor key_bounds = sequences.key_bounds;
  const std::int64_t most_queries = longest(sequences.query_lengths);
  const std::int64_t most_keys = longest(sequences.key_lengths);
  const Weight sinks = options.sinks ? *options.sinks : Weight();
  return record({qkv.q, qkv.k, qkv.v}, sinks.trained(),
                [&]() -> Recording {
                  const auto result = at::_flash_attention_forward(
                      qkv.q, gather_paths(qkv.k, sequences), gather_paths(qkv.v, sequences),
                      query_bounds, key_bounds, most_queries, most_keys,
                      /*dropout_p=*/0, causal, /*return_debug_mask=*/false, scale, before, after);
                  const Tensor& out = std::get<0>(result);
                  // [heads, queries]
                  const Tensor& log_sum_exp = std::get<1>(result);
                  if (sinks.value.defined()) {
                    const Tensor sink = sinks.value.to(at::kFloat).t();
                    out.mul_((log_sum_exp - sink).sigmoid_().t().unsqueeze(2));
                    log_sum_exp.copy_(at::logaddexp(log_sum_exp, sink));
                  }

                  return {{out},
                          [=, q = qkv.q, k = qkv.k, v = qkv.v, out = out.detach(),
                           rng_state = std::get<2>(result),
                           unused = std::get<3>(result)](const Tensors& d) {
                            if (sinks.trained())
                              add_sinks_gradient(sinks, log_sum_exp.t(),
                                                 d[0].to(at::kFloat).mul_(out).sum(2));
                            const auto [d_q, d_k, d_v] = at::_flash_attention_backward(
                                d[0], q, gather_paths(k, sequences), gather_paths(v, sequences),
                                out, log_sum_exp, query_bounds, key_bounds, most_queries, most_keys,
                                /*dropout_p=*/0, causal, rng_state, unused, scale, before, after);
                            return Tensors{d_q, sum_over_paths(plan, d_k, sequences),
                                           sum_over_paths(plan, d_v, sequences)};
                          }};
                })[0]
      .flatten(1);
}

// The same for what flash attention lacks: a T4, fp32, and heads wider than 256. It has no grouped
// heads, and its backward pass is not told of a window.
Tensor efficient_attention(const Qkv& qkv, const Sequences& sequences,
                           const AttentionOptions& options) {
  constexpr std::int64_t kNoMask = 0;
  constexpr std::int64_t kCausalFromTopLeft = 1;
  const std::int64_t heads = qkv.q.size(1);
  const auto result = at::_efficient_attention_forward(
      qkv.q.unsqueeze(0), with_heads(qkv.k, heads), with_heads(qkv.v, heads), /*bias=*/{},
      sequences.query_bounds, sequences.key_bounds, longest(sequences.query_lengths),
      longest(sequences.key_lengths), /*dropout_p=*/0,
      options.causal ? kCausalFromTopLeft : kNoMask,
      /*compute_log_sumexp=*/true, options.scale);
  return std::get<0>(result).squeeze(0).flatten(1);
}

// cuDNN builds a plan for each shape, which takes longer than a step, so it gets only round
// lengths.
bool suits_cudnn(const Tensor& q, const Sequences& sequences, const AttentionOptions& options) {
  const auto [shortest, length] = std::ranges::minmax(sequences.query_lengths);
  return options.causal && shortest == length && length % 64 == 0 && q.size(2) <= 128 &&
         !slides(options, length);
}

// Equally long sequences, seen as [sequences, heads, length, head_dim] without a copy.
Tensor cudnn_attention(const Qkv& qkv, const Sequences& sequences, double scale) {
  const auto dense = [&](const Tensor& x) {
    return x.unflatten(0, {std::ssize(sequences.query_lengths), -1}).transpose(1, 2);
  };
  const auto result = at::_scaled_dot_product_cudnn_attention(
      dense(qkv.q), dense(qkv.k), dense(qkv.v), {}, /*compute_log_sumexp=*/true, 0,
      /*is_causal=*/true, false, scale);
  return std::get<0>(result).transpose(1, 2).reshape({qkv.q.size(0), -1});
}

}  // namespace

Tensor attention(const KernelPlan& plan, const Qkv& qkv, const Sequences& sequences,
                 const AttentionOptions& options, const Tensor& token_keys) {
  const auto whole_paths = [&] {
    return Qkv{qkv.q, along_paths(plan, qkv.k, sequences), along_paths(plan, qkv.v, sequences)};
  };
  // Flash attention has no bias, and its own dropout depends on a token's place in the batch.
  if (options.dropout.applies(token_keys) || options.bias.table)
    return padded_attention(plan, whole_paths(), sequences, options, token_keys);
  // The kernels' windows reach equally far each way.
  if (options.beyond != AttentionOptions::Beyond::kNothing &&
      slides(options, longest(sequences.query_lengths)))
    return attend_each(plan, whole_paths(), sequences, options);

  const Tensor& q = qkv.q;
  if (takes(plan, Kernel::kCpuAttention, q)) return cpu_attention(qkv, sequences, options);
  const bool has_plain_softmax = options.soft_cap == 0 && !options.sinks;
  // All that every one of LibTorch's paths can do.
  const bool is_basic =
      has_plain_softmax && (!options.causal || sequences.query_lengths == sequences.key_lengths);
  if (is_basic && takes(plan, Kernel::kCudnnAttention, q) && suits_cudnn(q, sequences, options))
    return cudnn_attention(qkv, sequences, options.scale);
  if (options.soft_cap == 0 && takes(plan, Kernel::kFlashAttention, q) && q.size(2) <= 256)
    return flash_attention(plan, qkv, sequences, options);
  if (is_basic && takes(plan, Kernel::kEfficientAttention, q) &&
      !slides(options, longest(sequences.key_lengths)))
    return efficient_attention(qkv, sequences, options);
  if (takes(plan, Kernel::kTiledAttention, q))
    return tiled_attention(plan, qkv, sequences, options);
  return has_plain_softmax ? attend_each(plan, whole_paths(), sequences, options)
                           : padded_attention(plan, whole_paths(), sequences, options, token_keys);
}

}  // namespace hone::ops
