// The three fused attentions, by the checks of LibTorch 2.11's flash_api.cpp, attention.cu and
// attention_backward.cu. Dropout and biases are refused, as Hone never passes them.
#include "common/base/jobs.h"
#include "tests/standin/twins.h"

namespace hone::standin {
namespace {

using Lengths = std::vector<std::int64_t>;

// Sequences in a row. Each tensor is [tokens, its heads, head_dim].
struct Problem {
  Tensor q;
  Tensor k;
  Tensor v;
  Lengths query_lengths;
  Lengths key_lengths;
  std::optional<double> scale;
  // The keys that a query sees before and after its own; -1 for all.
  std::int64_t before = -1;
  std::int64_t after = -1;
  // Whether the last query's own key is the last one. Otherwise the first's is the first.
  bool ends_together = true;

  // The result, and the log-sum-exp as [heads, queries]. That is flash attention's layout; the
  // others have their own, which only their backward passes read.
  std::pair<Tensor, Tensor> forward() const {
    const auto [qs, ks, vs] = std::tuple(by_query(q), by_key(k), by_key(v));
    std::vector<Tensor> outs;
    std::vector<Tensor> log_sum_exps;
    for (std::size_t i = 0; i < qs.size(); ++i) {
      const Tensor scores = scores_of(i, qs[i], ks[i]);
      outs.push_back(scores.softmax(-1).bmm(vs[i]));
      log_sum_exps.push_back(scores.logsumexp(-1));
    }
    return {joined(outs), at::cat(log_sum_exps, 1)};
  }

  // Like the real ones, it knows the softmax only by the output and the log-sum-exp that it is
  // given.
  std::vector<Tensor> backward(const Tensor& d_out, const Tensor& out,
                               const Tensor& log_sum_exp) const {
    TORCH_CHECK(log_sum_exp.numel() > 0, "the backward pass needs compute_log_sumexp");
    TORCH_CHECK(log_sum_exp.scalar_type() == at::kFloat && log_sum_exp.is_contiguous() &&
                    log_sum_exp.sizes() == at::IntArrayRef({q.size(1), q.size(0)}),
                "logsumexp must be laid out as the forward pass gave it");
    for (const Tensor& x : {d_out, out}) {
      TORCH_CHECK(x.sizes() == q.sizes() && x.scalar_type() == q.scalar_type(),
                  "out and its gradient must have the query's shape and dtype");
    }
    const std::int64_t group = q.size(1) / k.size(1);
    const auto [qs, ks, vs] = std::tuple(by_query(q), by_key(k), by_key(v));
    const auto [ds, outs] = std::pair(by_query(d_out), by_query(out));
    const auto offsets = log_sum_exp.unsqueeze(2).split_with_sizes(query_lengths, 1);
    std::array<std::vector<Tensor>, 3> parts;
    for (std::size_t i = 0; i < qs.size(); ++i) {
      const Tensor weights = (scores_of(i, qs[i], ks[i]) - offsets[i]).exp();
      const Tensor d_scores =
          weights * (ds[i].bmm(vs[i].mT()) - (ds[i] * outs[i]).sum(-1, true)) * factor();
      parts[0].push_back(d_scores.bmm(ks[i]));
      parts[1].push_back(d_scores.mT().bmm(qs[i]).unflatten(0, {-1, group}).sum(1));
      parts[2].push_back(weights.mT().bmm(ds[i]).unflatten(0, {-1, group}).sum(1));
    }
    return {joined(parts[0]), joined(parts[1]), joined(parts[2])};
  }

  // Each sequence as fp32 [the query's heads, tokens, head_dim].
  std::vector<Tensor> split(const Tensor& x, const Lengths& lengths) const {
    return x.to(at::kFloat)
        .repeat_interleave(q.size(1) / x.size(1), 1)
        .transpose(0, 1)
        .split_with_sizes(lengths, 1);
  }
  std::vector<Tensor> by_query(const Tensor& x) const { return split(x, query_lengths); }
  std::vector<Tensor> by_key(const Tensor& x) const { return split(x, key_lengths); }
  Tensor joined(const std::vector<Tensor>& sequences) const {
    return at::cat(sequences, 1).transpose(0, 1).to(q.scalar_type()).contiguous();
  }

  double factor() const { return scale.value_or(1 / std::sqrt(q.size(2))); }
  Tensor scores_of(std::size_t sequence, const Tensor& queries, const Tensor& keys) const {
    return (queries.bmm(keys.mT()) * factor()).masked_fill(hidden(sequence), -INFINITY);
  }

  Tensor hidden(std::size_t sequence) const {
    const std::int64_t offset = ends_together ? key_lengths[sequence] - query_lengths[sequence] : 0;
    const Tensor ahead = at::arange(key_lengths[sequence]) -
                         at::arange(query_lengths[sequence]).unsqueeze(1) - offset;
    return ahead.gt(after < 0 ? INT64_MAX : after) | ahead.lt(before < 0 ? INT64_MIN : -before);
  }
};

// The kernels trust both: a bound past the end is an illegal access, and a longer sequence is cut.
Lengths lengths_from(const Tensor& bounds, const c10::IValue& longest, std::int64_t tokens) {
  TORCH_CHECK(bounds.defined() && bounds.scalar_type() == at::kInt && bounds.dim() == 1 &&
                  bounds.is_contiguous(),
              "cu_seqlens must be a contiguous vector of int32");
  const Tensor lengths = bounds.diff().to(at::kLong);
  TORCH_CHECK(bounds[0].item<int>() == 0 && bounds[-1].item<int>() == tokens &&
                  lengths.min().item<int>() > 0,
              "cu_seqlens must rise from 0 to the number of tokens");
  TORCH_CHECK(lengths.max().item<int>() <= longest.toInt() && longest.toInt() <= tokens,
              "max_seqlen is not the longest length");
  return {lengths.data_ptr<std::int64_t>(), lengths.data_ptr<std::int64_t>() + lengths.numel()};
}

void check_heads(const Call& call, const Problem& problem, std::int64_t largest_head) {
  const Tensor& q = problem.q;
  TORCH_CHECK(call["dropout_p"].toDouble() == 0, "the stand-in's attention has no dropout");
  TORCH_CHECK(
      q.dim() == 3 && problem.k.sizes() == problem.v.sizes() && q.size(2) == problem.k.size(2),
      "query, key and value differ in shape");
  TORCH_CHECK(problem.query_lengths.size() == problem.key_lengths.size(),
              "the numbers of sequences differ");
  TORCH_CHECK(q.size(1) % problem.k.size(1) == 0, "the key's heads must divide the query's");
  TORCH_CHECK(q.size(2) <= largest_head && q.size(2) * q.itemsize() % 16 == 0,
              "no kernel takes heads of ", q.size(2));
  for (const Tensor& x : {call.tensor("query"), call.tensor("key"), call.tensor("value")}) {
    TORCH_CHECK(x.scalar_type() == q.scalar_type(),
                "query, key and value must have the same dtype");
    TORCH_CHECK(x.stride(-1) == 1, "the last dimension must be contiguous");
    auto offsets = reinterpret_cast<std::uintptr_t>(x.data_ptr());
    for (std::int64_t axis = 0; axis + 1 < x.dim(); ++axis)
      offsets |= x.size(axis) > 1 ? x.stride(axis) * x.itemsize() : 0;
    TORCH_CHECK(offsets % 16 == 0, "a head is not aligned to 16 bytes");
  }
}

Problem flash(const Call& call) {
  const Tensor q = call.tensor("query");
  const Tensor k = call.tensor("key");
  TORCH_CHECK(call.capability >= kAmpere, "FlashAttention only supports Ampere GPUs or newer");
  TORCH_CHECK(is_half(q), "FlashAttention only supports fp16 and bf16");
  Problem problem{q,
                  k,
                  call.tensor("value"),
                  lengths_from(call.tensor("cum_seq_q"), call["max_q"], q.size(0)),
                  lengths_from(call.tensor("cum_seq_k"), call["max_k"], k.size(0)),
                  call["scale"].toOptional<double>(),
                  call["window_size_left"].toOptional<std::int64_t>().value_or(-1),
                  call["is_causal"].toBool()
                      ? 0
                      : call["window_size_right"].toOptional<std::int64_t>().value_or(-1)};
  check_heads(call, problem, 256);
  return problem;
}

Results flash_forward(const Call& call) {
  const auto [out, log_sum_exp] = flash(call).forward();
  return {out, log_sum_exp, at::empty({0}), at::empty({0}), at::empty({0})};
}

Results flash_backward(const Call& call) {
  const std::vector<Tensor> d =
      flash(call).backward(call.tensor("grad_out"), call.tensor("out"), call.tensor("logsumexp"));
  return {d[0], d[1], d[2]};
}

// Its tensors are [1, tokens, heads, head_dim].
Problem efficient(const Call& call) {
  const Tensor q = call.tensor("query");
  const Tensor k = call.tensor("key");
  const std::int64_t mask = call["custom_mask_type"].toInt();
  TORCH_CHECK(call.capability >= (q.scalar_type() == at::kBFloat16 ? kAmpere : kTuring),
              "cutlassF: no kernel found to launch");
  TORCH_CHECK(q.dim() == 4 && q.size(0) == 1, "cu_seqlen only supports batch_size=1");
  TORCH_CHECK(q.size(2) == k.size(2), "query and key must have the same number of heads");
  TORCH_CHECK(mask >= 0 && mask <= 2, "invalid value for `custom_mask_type`");
  TORCH_CHECK(!call.tensor("bias").defined(), "cu seqlen + bias not supported");
  TORCH_CHECK(call["window_size"].isNone(),
              "autograd does not pass the window to the backward pass");
  Problem problem{q[0],
                  k[0],
                  call.tensor("value")[0],
                  lengths_from(call.tensor("cu_seqlens_q"), call["max_seqlen_q"], q.size(1)),
                  lengths_from(call.tensor("cu_seqlens_k"), call["max_seqlen_k"], k.size(1)),
                  call["scale"].toOptional<double>(),
                  -1,
                  mask == 0 ? -1 : 0,
                  mask == 2};
  check_heads(call, problem, 65536);
  return problem;
}

Results efficient_forward(const Call& call) {
  const auto [out, log_sum_exp] = efficient(call).forward();
  return {out.unsqueeze(0),     call["compute_log_sumexp"].toBool() ? log_sum_exp : at::empty({0}),
          at::empty({0}),       at::empty({0}),
          call["max_seqlen_q"], call["max_seqlen_k"]};
}

Results efficient_backward(const Call& call) {
  const std::vector<Tensor> d = efficient(call).backward(
      call.tensor("grad_out_")[0], call.tensor("out")[0], call.tensor("logsumexp"));
  return {d[0].unsqueeze(0), d[1].unsqueeze(0), d[2].unsqueeze(0), Tensor()};
}

// cuDNN's tensors are [sequences, heads, length, head_dim].
Tensor in_a_row(const Tensor& x) { return x.transpose(1, 2).flatten(0, 1); }
Tensor by_sequence(const Tensor& x, std::int64_t sequences) {
  return x.unflatten(0, {sequences, -1}).transpose(1, 2);
}

Problem cudnn(const Call& call) {
  const Tensor q = call.tensor("query");
  const Tensor k = call.tensor("key");
  TORCH_CHECK(call.capability >= kAmpere, "cuDNN attention only supports Ampere GPUs or newer");
  TORCH_CHECK(is_half(q) && q.dim() == 4, "cuDNN attention takes four dimensions of fp16 or bf16");
  TORCH_CHECK(!call.tensor("attn_bias").defined(), "the stand-in's attention has no bias");
  TORCH_CHECK(k.size(2) > 1, "cuDNN attention does not support a key of length 1");
  Problem problem{in_a_row(q),
                  in_a_row(k),
                  in_a_row(call.tensor("value")),
                  Lengths(q.size(0), q.size(2)),
                  Lengths(k.size(0), k.size(2)),
                  call["scale"].toOptional<double>(),
                  -1,
                  call["is_causal"].toBool() ? 0 : -1,
                  false};
  check_heads(call, problem, 128);
  return problem;
}

Results cudnn_forward(const Call& call) {
  const Problem problem = cudnn(call);
  const auto [out, log_sum_exp] = problem.forward();
  return {by_sequence(out, std::ssize(problem.query_lengths)),
          call["compute_log_sumexp"].toBool() ? log_sum_exp : at::empty({0}),
          Tensor(),
          Tensor(),
          problem.query_lengths.front(),
          problem.key_lengths.front(),
          at::empty({0}),
          at::empty({0}),
          Tensor()};
}

Results cudnn_backward(const Call& call) {
  TORCH_CHECK(!at::globalContext().deterministicAlgorithms(),
              "cuDNN attention has no deterministic backward pass");
  Results results;
  for (const Tensor& d :
       cudnn(call).backward(in_a_row(call.tensor("grad_out")), in_a_row(call.tensor("out")),
                            call.tensor("logsumexp")))
    results.emplace_back(by_sequence(d, call.tensor("query").size(0)));
  return results;
}

}  // namespace

Twins attention_twins() {
  return {{"aten::_flash_attention_forward", flash_forward},
          {"aten::_flash_attention_backward", flash_backward},
          {"aten::_efficient_attention_forward", efficient_forward},
          {"aten::_efficient_attention_backward", efficient_backward},
          {"aten::_scaled_dot_product_cudnn_attention", cudnn_forward},
          {"aten::_scaled_dot_product_cudnn_attention_backward", cudnn_backward}};
}

}  // namespace hone::standin
