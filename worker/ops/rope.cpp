#include "worker/ops/rope.h"

#include <c10/util/accumulate.h>

#include <array>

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

// How many heads of the projection lie before the keys, in the keys, and after them.
std::array<std::int64_t, 3> head_sections(const HeadLayout& layout) {
  return {layout.heads * (layout.has_gate ? 2 : 1), layout.kv_heads,
          layout.values_are_keys ? 0 : layout.kv_heads};
}

std::int64_t fused_heads(const HeadLayout& layout) {
  return c10::sum_integers(head_sections(layout));
}

Qkv split_plain(const Tensor& qkv, const HeadLayout& layout, const Angles& angles) {
  const Tensors parts =
      qkv.unflatten(1, {-1, layout.head_dim}).split_with_sizes(head_sections(layout), 1);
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

std::int64_t turned_pairs(const Angles& angles) {
  return angles.cos.defined() ? angles.cos.size(1) : 0;
}

// `like` gives the type and the number of tokens.
kernels::Rotation describe(const Tensor& like, const Tensor& qkv, const HeadLayout& layout,
                           const Angles& angles) {
  return {.element = element_of(like),
          .tokens = like.size(0),
          .heads = static_cast<int>(layout.heads),
          .kv_heads = static_cast<int>(layout.kv_heads),
          .fused_heads = static_cast<int>(fused_heads(layout)),
          .head_dim = static_cast<int>(layout.head_dim),
          .pairs = static_cast<int>(turned_pairs(angles)),
          .epsilon = static_cast<float>(layout.epsilon),
          .norm_offset = static_cast<float>(layout.norm_offset),
          .norms_values = layout.norms_values,
          .values_are_keys = layout.values_are_keys,
          .has_gate = layout.has_gate,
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
      trains_norms(layout) ? d.q.new_empty({count, 2, layout.head_dim}, at::kFloat) : Tensor();
  Tensor d_qkv = new_rows(plan, d.q, tokens, projection_width(layout));
  run_kernel(kernels::RopeBackward{describe(d.q, qkv, layout, angles), static_cast<int>(blocks),
                                   data_of(d.q), data_of(d.k), data_of(d.v), data_of(d.gate),
                                   rows_of(d_qkv), floats_of(parts)},
             d_qkv, blocks);
  const Tensor d_weights = parts.defined() ? parts.sum(0) : parts;
  if (is_trained(layout.q_norm)) layout.q_norm->grad.add_(d_weights[0]);
  if (is_trained(layout.k_norm)) layout.k_norm->grad.add_(d_weights[1]);
  return d_qkv;
}

// Autograd is given only the outputs that the layout has, in the order of Qkv.
std::vector<at::DimVector> qkv_shapes(std::int64_t tokens, const HeadLayout& layout) {
  std::vector<at::DimVector> shapes = {{tokens, layout.heads, layout.head_dim}};
  if (layout.kv_heads > 0) shapes.resize(3, {tokens, layout.kv_heads, layout.head_dim});
  if (layout.has_gate) shapes.push_back({tokens, layout.heads * layout.head_dim});
  return shapes;
}

Qkv as_qkv(const Tensors& outputs, const HeadLayout& layout) {
  const Tensor gate = layout.has_gate ? outputs.back() : Tensor();
  if (layout.kv_heads == 0) return {.q = outputs[0], .gate = gate};
  return {outputs[0], outputs[1], outputs[2], gate};
}

Recording forward_kernel(const KernelPlan& plan, const Tensor& qkv, const HeadLayout& layout,
                         const Angles& angles) {
  const std::vector<at::DimVector> shapes = qkv_shapes(qkv.size(0), layout);
  Tensors outputs;
  outputs.reserve(shapes.size());
  for (const at::DimVector& shape : shapes) outputs.push_back(qkv.new_empty(shape));
  const auto [q, k, v, gate] = as_qkv(outputs, layout);
  run_kernel(kernels::RopeForward{describe(qkv, qkv, layout, angles), data_of(q), data_of(k),
                                  data_of(v), data_of(gate)},
             qkv, qkv.size(0));
  const Tensor kept = layout.q_norm ? qkv : Tensor();
  const auto backward = [plan, kept, layout, angles, shapes, options = qkv.options()](Tensors d) {
    for (std::size_t i = 0; i < d.size(); ++i)
      d[i] = d[i].defined() ? d[i].contiguous() : at::zeros(shapes[i], options);
    return Tensors{backward_kernel(plan, as_qkv(d, layout), kept, layout, angles)};
  };
  return {outputs, backward};
}

}  // namespace

std::int64_t projection_width(const HeadLayout& layout) {
  return fused_heads(layout) * layout.head_dim;
}

Tensor rotate_halves(const Tensor& heads, const Angles& angles) {
  const Tensors pairs = heads.to(at::kFloat).unflatten(2, {2, 2, -1}).unbind(3);
  const Tensor cos = angles.cos.view({heads.size(0), 1, 2, -1});
  const Tensor sin = angles.sin.view({heads.size(0), 1, 2, -1});
  return at::stack({pairs[0] * cos - pairs[1] * sin, pairs[1] * cos + pairs[0] * sin}, 3)
      .flatten(2)
      .to(heads.scalar_type());
}

Qkv split_and_rotate(const KernelPlan& plan, const Tensor& qkv, const HeadLayout& layout,
                     const Angles& angles) {
  TORCH_CHECK(qkv.size(1) == projection_width(layout), "split_and_rotate expects ",
              fused_heads(layout), " heads of ", layout.head_dim, ", and got a width of ",
              qkv.size(1));
  const bool suits_kernel = layout.head_dim % (2L * kernels::kPack) == 0 &&
                            layout.head_dim <= kernels::kLargestHead &&
                            turned_pairs(angles) % kernels::kPack == 0;
  // With neither a turn nor norms, the twin only takes views.
  const bool has_work = angles.cos.defined() || layout.q_norm;
  if (!has_work || !suits_kernel || !plan.has(Kernel::kRope))
    return split_plain(qkv, layout, angles);
  return as_qkv(record({qkv}, trains_norms(layout),
                       [&] { return forward_kernel(plan, qkv.contiguous(), layout, angles); }),
                layout);
}

}  // namespace hone::ops
