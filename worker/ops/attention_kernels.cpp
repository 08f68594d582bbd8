#include "worker/ops/attention_kernels.h"

#include "worker/kernels/host_attention.h"
#include "worker/ops/dispatch.h"

namespace hone::ops {
namespace {

kernels::Attention::Heads heads_in(const Tensor& rows) { return {rows.data_ptr(), rows.stride(0)}; }

// What both passes of a kernel are given, with the tensors that it points into.
struct AttentionInputs {
  AttentionInputs(const Qkv& qkv, const Sequences& sequences, const AttentionOptions& options)
      : q(as_rows(qkv.q.flatten(1))),
        k(as_rows(qkv.k.flatten(1))),
        v(as_rows(qkv.v.flatten(1))),
        query_bounds(sequences.query_bounds),
        key_bounds(sequences.key_bounds),
        sinks(options.sinks ? Weight{options.sinks->value.to(at::kFloat), options.sinks->grad}
                            : Weight()),
        args{.element = element_of(q),
             .sequences = static_cast<int>(sequences.query_lengths.size()),
             .heads = static_cast<int>(qkv.q.size(1)),
             .kv_heads = static_cast<int>(qkv.k.size(1)),
             .head_dim = static_cast<int>(qkv.q.size(2)),
             .scale = static_cast<float>(options.scale),
             .soft_cap = static_cast<float>(options.soft_cap),
             .sinks = floats_of(sinks.value),
             .causal = options.causal,
             .window = static_cast<int>(std::min(options.window, k.size(0))),
             .query_bounds = query_bounds.data_ptr<std::int32_t>(),
             .key_bounds = key_bounds.data_ptr<std::int32_t>(),
             .most_queries = static_cast<int>(std::ranges::max(sequences.query_lengths)),
             .most_keys = static_cast<int>(std::ranges::max(sequences.key_lengths)),
             .q = heads_in(q),
             .k = heads_in(k),
             .v = heads_in(v)} {}

  // Uninitialised, for the gradient of q, k or v.
  Tensor new_heads(const Tensor& like) const {
    return like.new_empty({like.size(0), like.size(1) / args.head_dim, args.head_dim});
  }

  Tensor q;
  Tensor k;
  Tensor v;
  Tensor query_bounds;
  Tensor key_bounds;
  Weight sinks;
  kernels::Attention args;
};

}  // namespace

Tensor cpu_attention(const Qkv& qkv, const Sequences& sequences, const AttentionOptions& options) {
  namespace host = kernels::host;
  return record({qkv.q, qkv.k, qkv.v}, is_trained(options.sinks), [&]() -> Recording {
    const AttentionInputs in(qkv, sequences, options);
    const auto run = [values = in.q.numel()](const auto& args) {
      in_parallel(typeid(args), std::int64_t{args.heads} * args.sequences, values,
                  [&](host::Items some) { host::run(args, some); });
    };
    const Tensor out = in.q.new_empty(in.q.sizes());
    const Tensor path_rows = sequences.tree ? sequences.tree->path_rows : Tensor();
    const host::TreeAttention args{in.args,
                                   sequences.tree ? path_rows.data_ptr<std::int32_t>() : nullptr};
    run(host::AttentionForward{args, data_of(out)});

    return {{out}, [in, run, args, held = path_rows](const Tensors& d) {
              const std::int64_t group = args.heads / args.kv_heads;
              const Tensor d_out = as_rows(d[0]);
              const Tensor d_q = in.new_heads(in.q);
              const Tensor d_kv =
                  d_q.new_empty({2, in.k.size(0), args.kv_heads, group, args.head_dim}, at::kFloat);
              const Tensor d_sinks = d_kv.new_empty({args.heads, args.sequences});
              run(host::AttentionBackward{args, heads_in(d_out), data_of(d_q), floats_of(d_kv[0]),
                                          floats_of(d_kv[1]), floats_of(d_sinks)});
              if (in.sinks.trained()) in.sinks.grad.add_(d_sinks.sum(1));
              const Tensor summed =
                  (group > 1 ? d_kv.sum(3) : d_kv.squeeze(3)).to(d_q.scalar_type());
              return Tensors{d_q, summed[0], summed[1]};
            }};
  })[0];
}

Tensor tiled_attention(const KernelPlan& plan, const Qkv& qkv, const Sequences& sequences,
                       const AttentionOptions& options) {
  // Shared keys are gathered for either pass, rather than kept.
  const auto inputs = [q = qkv.q, k = qkv.k, v = qkv.v, sequences, options] {
    return AttentionInputs({q, gather_paths(k, sequences), gather_paths(v, sequences)}, sequences,
                           options);
  };
  return record({qkv.q, qkv.k, qkv.v}, is_trained(options.sinks), [&]() -> Recording {
    const AttentionInputs in = inputs();
    const Tensor out = in.q.new_empty(in.q.sizes());
    const Tensor log_sum_exp = out.new_empty({out.size(0), in.args.heads}, at::kFloat);
    launch(kernels::TiledAttentionForward{in.args, data_of(out), floats_of(log_sum_exp)},
           stream_of(out));

    return {{out}, [plan, sequences, inputs, log_sum_exp, out = out.detach()](const Tensors& d) {
              const AttentionInputs in = inputs();
              const Tensor d_out = as_rows(d[0]);
              const Tensor out_dots = at::empty_like(log_sum_exp);
              Tensors d_qkv = {in.new_heads(in.q), in.new_heads(in.k), in.new_heads(in.v)};
              const kernels::TiledAttentionForward forward{in.args, data_of(out),
                                                           floats_of(log_sum_exp)};
              launch(kernels::TiledAttentionBackward{forward, heads_in(d_out), floats_of(out_dots),
                                                     data_of(d_qkv[0]), data_of(d_qkv[1]),
                                                     data_of(d_qkv[2])},
                     stream_of(out));
              if (in.sinks.trained()) add_sinks_gradient(in.sinks, log_sum_exp, out_dots);
              return Tensors{d_qkv[0], sum_over_paths(plan, d_qkv[1], sequences),
                             sum_over_paths(plan, d_qkv[2], sequences)};
            }};
  })[0];
}

void add_sinks_gradient(const Weight& sinks, const Tensor& log_sum_exp, const Tensor& out_dots) {
  sinks.grad.sub_((sinks.value - log_sum_exp).exp_().mul_(out_dots).sum(0));
}

}  // namespace hone::ops
