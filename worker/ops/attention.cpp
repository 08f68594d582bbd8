#include "worker/ops/attention.h"

#include "worker/kernels/host_attention.h"
#include "worker/ops/dispatch.h"
#include "worker/ops/padded_attention.h"

namespace hone::ops {
namespace {

std::int64_t longest(const std::vector<std::int64_t>& lengths) { return std::ranges::max(lengths); }

bool slides(const AttentionOptions& options, std::int64_t keys) {
  return options.window > 0 && options.window < keys;
}

// [queries, keys], true where the query sees the key.
Tensor visibility(std::int64_t length, std::int64_t window, at::Device device) {
  return at::ones({length, length}, at::TensorOptions(device).dtype(at::kBool))
      .tril()
      .triu(1 - window);
}

// From [tokens, its heads, head_dim] to [1, tokens, heads, head_dim].
Tensor with_heads(const Tensor& x, std::int64_t heads) {
  return x.unsqueeze(2).expand({-1, -1, heads / x.size(1), -1}).flatten(1, 2).unsqueeze(0);
}

Tensor attend_one(const KernelPlan& plan, const Qkv& sequence, const AttentionOptions& options) {
  const std::int64_t length = sequence.q.size(0);
  const auto by_head = [&](const Tensor& x) {
    return with_heads(plan.is_cpu ? x.to(at::kFloat) : x, sequence.q.size(1)).transpose(1, 2);
  };
  const bool is_masked = slides(options, length);
  const Tensor out = at::scaled_dot_product_attention(
      by_head(sequence.q), by_head(sequence.k), by_head(sequence.v),
      is_masked ? std::optional(visibility(length, options.window, sequence.q.device()))
                : std::nullopt,
      0, options.causal && !is_masked, options.scale);
  return out.squeeze(0).transpose(0, 1).to(sequence.q.scalar_type());
}

Tensor attend_each(const KernelPlan& plan, const Qkv& qkv, const Sequences& sequences,
                   const AttentionOptions& options) {
  TORCH_CHECK(!options.causal || sequences.query_lengths == sequences.key_lengths,
              "plain causal attention takes as many keys as queries");
  const Tensors q = qkv.q.split_with_sizes(sequences.query_lengths);
  const Tensors k = qkv.k.split_with_sizes(sequences.key_lengths);
  const Tensors v = qkv.v.split_with_sizes(sequences.key_lengths);
  Tensors outputs;
  for (std::size_t i = 0; i < q.size(); ++i)
    outputs.push_back(attend_one(plan, {q[i], k[i], v[i]}, options));
  return at::cat(outputs).flatten(1);
}

Tensor cpu_attention(const Qkv& given, const Sequences& sequences,
                     const AttentionOptions& options) {
  namespace host = kernels::host;
  const auto heads_in = [](const Tensor& rows) {
    return host::Attention::Heads{rows.data_ptr(), rows.stride(0)};
  };
  const std::int64_t heads = given.q.size(1);
  const std::int64_t head_dim = given.q.size(2);
  const std::int64_t count = std::ssize(sequences.query_lengths);
  return record({given.q, given.k, given.v}, is_trained(options.sinks), [&]() -> Recording {
    const Weight sinks = options.sinks ? *options.sinks : Weight();
    const Tensors kept = {
        as_rows(given.q.flatten(1)), as_rows(given.k.flatten(1)),
        as_rows(given.v.flatten(1)), sequences.query_bounds,
        sequences.key_bounds,        options.sinks ? sinks.value.to(at::kFloat) : Tensor()};
    const host::Attention shared{element_of(given.q),
                                 static_cast<int>(count),
                                 static_cast<int>(heads),
                                 static_cast<int>(given.k.size(1)),
                                 static_cast<int>(head_dim),
                                 static_cast<float>(options.scale),
                                 static_cast<float>(options.soft_cap),
                                 floats_of(kept[5]),
                                 options.causal,
                                 options.window,
                                 kept[3].data_ptr<std::int32_t>(),
                                 kept[4].data_ptr<std::int32_t>(),
                                 heads_in(kept[0]),
                                 heads_in(kept[1]),
                                 heads_in(kept[2])};
    const auto run = [=, values = given.q.numel()](const auto& args) {
      in_parallel(typeid(args), heads * count, values,
                  [&](host::Items some) { host::run(args, some); });
    };
    const Tensor out = kept[0].new_empty(kept[0].sizes());
    run(host::AttentionForward{shared, data_of(out)});

    return {{out}, [=](const Tensors& d) {
              const Tensor d_out = as_rows(d[0]);
              const Tensor d_q = d_out.new_empty({d_out.size(0), heads, head_dim});
              const Tensor d_kv = d_out.new_empty(
                  {2, kept[1].size(0), shared.kv_heads, heads / shared.kv_heads, head_dim},
                  at::kFloat);
              const Tensor d_sinks = d_kv.new_empty({heads, count});
              run(host::AttentionBackward{shared, heads_in(d_out), data_of(d_q), floats_of(d_kv[0]),
                                          floats_of(d_kv[1]), floats_of(d_sinks)});
              if (sinks.trained()) sinks.grad.add_(d_sinks.sum(1));
              const Tensor summed =
                  (heads > shared.kv_heads ? d_kv.sum(3) : d_kv.squeeze(3)).to(d_q.scalar_type());
              return Tensors{d_q, summed[0], summed[1]};
            }};
  })[0];
}

// One call for the whole batch.
Tensor flash_attention(const Qkv& qkv, const Sequences& sequences,
                       const AttentionOptions& options) {
  // The window counts the keys before the query's own; -1 is no limit.
  const std::optional<std::int64_t> before = options.window - 1;
  const std::optional<std::int64_t> after = options.causal ? 0 : -1;
  const auto result = at::_flash_attention_forward(
      qkv.q, qkv.k, qkv.v, sequences.query_bounds, sequences.key_bounds,
      longest(sequences.query_lengths), longest(sequences.key_lengths),
      /*dropout_p=*/0, options.causal, /*return_debug_mask=*/false,
      std::optional<double>(options.scale), before, after);
  return std::get<0>(result).flatten(1);
}

// The same for what flash attention lacks: a T4, and fp32. It has no grouped heads, and its
// backward pass is not told of a window.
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
  // Flash attention has no bias, and its own dropout depends on a token's place in the batch.
  if (!sequences.key_rows.empty() || options.dropout.applies(token_keys) || options.bias.table)
    return padded_attention(plan, qkv, sequences, options, token_keys);
  const Tensor& q = qkv.q;
  if (takes(plan, Kernel::kCpuAttention, q)) return cpu_attention(qkv, sequences, options);
  if (options.soft_cap > 0 || options.sinks)
    return padded_attention(plan, qkv, sequences, options, token_keys);
  if (takes(plan, Kernel::kCudnnAttention, q) && suits_cudnn(q, sequences, options))
    return cudnn_attention(qkv, sequences, options.scale);
  if (takes(plan, Kernel::kFlashAttention, q) && q.size(2) <= 256)
    return flash_attention(qkv, sequences, options);
  if (takes(plan, Kernel::kEfficientAttention, q) &&
      !slides(options, longest(sequences.key_lengths)))
    return efficient_attention(qkv, sequences, options);
  return attend_each(plan, qkv, sequences, options);
}

}  // namespace hone::ops
