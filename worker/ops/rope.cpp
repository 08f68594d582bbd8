#include "worker/ops/rope.h"

#include "worker/ops/dispatch.h"
#include "worker/ops/norm.h"

namespace hone::ops {
namespace {

Tensor rotate_plain(const Tensor& x, const Weight* norm, const HeadLayout& layout,
                    const Angles& angles) {
  const Tensor normed = norm ? plain_rms_norm(x, *norm, layout.epsilon, layout.norm_offset) : x;
  if (!angles.cos.defined()) return normed.to(x.scalar_type());
  const std::int64_t pairs = angles.cos.size(1);
  Tensors parts = normed.to(at::kFloat)
                      .split_with_sizes(2 * pairs == x.size(2)
                                            ? std::vector{pairs, pairs}
                                            : std::vector{pairs, pairs, x.size(2) - 2 * pairs},
                                        2);
  const Tensor cos = angles.cos.unsqueeze(1);
  const Tensor sin = angles.sin.unsqueeze(1);
  const Tensor first = parts[0] * cos - parts[1] * sin;
  parts[1] = parts[1] * cos + parts[0] * sin;
  parts[0] = first;
  return at::cat(parts, -1).to(x.scalar_type());
}

Qkv split_plain(const Tensor& qkv, const HeadLayout& layout, const Angles& angles) {
  const Tensors parts =
      qkv.unflatten(1, {-1, layout.head_dim})
          .split_with_sizes({layout.heads * (layout.has_gate ? 2 : 1), layout.kv_heads,
                             layout.values_are_keys ? 0 : layout.kv_heads},
                            1);
  Qkv out{.q = parts[0]};
  if (layout.has_gate) {
    const Tensors halves = parts[0].unflatten(1, {layout.heads, 2}).unbind(2);
    out = {.q = halves[0], .gate = halves[1].flatten(1)};
  }
  out.q = rotate_plain(out.q, layout.q_norm, layout, angles);
  if (layout.kv_heads == 0) return out;
  out.k = rotate_plain(parts[1], layout.k_norm, layout, angles);
  out.v = parts[layout.values_are_keys ? 1 : 2];
  if (layout.norms_values) out.v = plain_rms_norm(out.v, layout.epsilon).to(qkv.scalar_type());
  return out;
}

// `like` gives the type and the number of tokens.
kernels::Rotation describe(const Tensor& like, const Tensor& qkv, const HeadLayout& layout,
                           const Angles& angles) {
  return {.element = element_of(like),
          .tokens = like.size(0),
          .heads = static_cast<int>(layout.heads),
          .kv_heads = static_cast<int>(layout.kv_heads),
          .head_dim = static_cast<int>(layout.head_dim),
          .epsilon = static_cast<float>(layout.epsilon),
          .cos = floats_of(angles.cos),
          .sin = floats_of(angles.sin),
          .q_weight = layout.q_norm ? data_of(layout.q_norm->value) : nullptr,
          .k_weight = layout.k_norm ? data_of(layout.k_norm->value) : nullptr,
          .qkv = data_of(qkv)};
}

bool trains_norms(const HeadLayout& layout) {
  return is_trained(layout.q_norm) || is_trained(layout.k_norm);
}

Tensor backward_kernel(const KernelPlan& plan, const Qkv& d, const Tensor& qkv,
                       const HeadLayout& layout, const Angles& angles) {
  const std::int64_t tokens = d.q.size(0);
  const std::int64_t blocks = backward_blocks(plan, tokens);
  const std::int64_t count = blocks * (plan.is_cpu ? 1 : kernels::kThreads / kernels::kWarp);
  const Tensor parts =
      trains_norms(layout) ? angles.cos.new_empty({count, 2, layout.head_dim}) : Tensor();
  Tensor d_qkv =
      new_rows(plan, d.q, tokens, (layout.heads + 2 * layout.kv_heads) * layout.head_dim);
  run_kernel(kernels::RopeBackward{describe(d.q, qkv, layout, angles), static_cast<int>(blocks),
                                   data_of(d.q), data_of(d.k), data_of(d.v), rows_of(d_qkv),
                                   floats_of(parts)},
             d_qkv, blocks);
  const Tensor d_weights = parts.defined() ? parts.sum(0) : parts;
  if (is_trained(layout.q_norm)) layout.q_norm->grad.add_(d_weights[0]);
  if (is_trained(layout.k_norm)) layout.k_norm->grad.add_(d_weights[1]);
  return d_qkv;
}

Recording forward_kernel(const KernelPlan& plan, const Tensor& qkv, const HeadLayout& layout,
                         const Angles& angles) {
  const Tensor q = qkv.new_empty({qkv.size(0), layout.heads, layout.head_dim});
  const Tensor k = qkv.new_empty({qkv.size(0), layout.kv_heads, layout.head_dim});
  const Tensor v = at::empty_like(k);
  run_kernel(
      kernels::RopeForward{describe(qkv, qkv, layout, angles), data_of(q), data_of(k), data_of(v)},
      qkv, qkv.size(0));
  return {{q, k, v},
          [plan, kept = layout.q_norm ? qkv : Tensor(), layout, angles](const Tensors& d) {
            const Qkv gradients{d[0].contiguous(), d[1].contiguous(), d[2].contiguous()};
            return Tensors{backward_kernel(plan, gradients, kept, layout, angles)};
          }};
}

}  // namespace

Qkv split_and_rotate(const KernelPlan& plan, const Tensor& qkv, const HeadLayout& layout,
                     const Angles& angles) {
  const bool suits_kernel = layout.head_dim % (2L * kernels::kPack) == 0 &&
                            layout.head_dim <= kernels::kLargestHead && layout.kv_heads > 0 &&
                            layout.norm_offset == 0 && !layout.norms_values &&
                            !layout.values_are_keys && !layout.has_gate;
  const bool turns_whole_heads = angles.cos.defined() && 2 * angles.cos.size(1) == layout.head_dim;
  if (turns_whole_heads && suits_kernel && plan.has(Kernel::kRope)) {
    const Tensors parts = record({qkv}, trains_norms(layout),
                                 [&] { return forward_kernel(plan, qkv, layout, angles); });
    return {parts[0], parts[1], parts[2]};
  }
  return split_plain(qkv, layout, angles);
}

}  // namespace hone::ops
