#include "worker/ops/cross_entropy.h"

#include "worker/ops/dispatch.h"

namespace hone::ops {
namespace {

Tensor cross_entropy_plain(const Tensor& logits, const Tensor& labels, double smoothing,
                           const Tensor& scale, double soft_cap, const RowExtras& extras) {
  const Tensor squashed = soft_cap > 0 ? (logits.to(at::kFloat) / soft_cap).tanh_() : Tensor();
  const auto capped = [&] { return soft_cap > 0 ? squashed * soft_cap : logits; };
  const Tensor log_probabilities = capped().log_softmax(1, at::kFloat);
  const Tensor index = labels.to(at::kLong).unsqueeze(1);
  Tensor losses = log_probabilities.gather(1, index).squeeze(1) * (smoothing - 1);
  if (smoothing > 0) losses -= smoothing * log_probabilities.mean(1);
  if (extras.figures.defined()) {
    extras.figures.copy_(
        at::stack({-log_probabilities.exp().mul_(log_probabilities).sum(1),
                   capped().mean(1, false, at::kFloat),
                   logits.gather(1, index).squeeze(1).ge(logits.amax(1)).to(at::kFloat)},
                  1));
  }
  if (!scale.defined()) return losses;

  const Tensor& gradient = log_probabilities.exp_();
  gradient.scatter_(1, index, gradient.gather(1, index) - (1 - smoothing));
  if (smoothing > 0) gradient.sub_(smoothing / static_cast<double>(logits.size(1)));
  if (soft_cap > 0) gradient.mul_(squashed.square_().neg_().add_(1));
  logits.copy_(gradient.mul_(extras.scales.defined() ? scale * extras.scales.unsqueeze(1) : scale));
  return losses;
}

}  // namespace

Tensor cross_entropy_(const KernelPlan& plan, const Tensor& logits, const Tensor& labels,
                      double smoothing, const Tensor& scale, double soft_cap,
                      const RowExtras& extras) {
  if (!plan.has(Kernel::kCrossEntropy))
    return cross_entropy_plain(logits, labels, smoothing, scale, soft_cap, extras);
  Tensor losses = at::empty({logits.size(0)}, logits.options().dtype(at::kFloat));
  TORCH_CHECK(logits.stride(1) == 1, "the logits of a row must follow each other");
  run_kernel(kernels::CrossEntropy{.element = element_of(logits),
                                   .rows = logits.size(0),
                                   .vocabulary = static_cast<int>(logits.size(1)),
                                   .stride = logits.stride(0),
                                   .smoothing = static_cast<float>(smoothing),
                                   .soft_cap = static_cast<float>(soft_cap),
                                   .labels = labels.data_ptr<std::int32_t>(),
                                   .scale = floats_of(scale),
                                   .logits = logits.data_ptr(),
                                   .losses = floats_of(losses),
                                   .row_scales = floats_of(extras.scales),
                                   .figures = floats_of(extras.figures)},
             logits, logits.size(0));
  return losses;
}

}  // namespace hone::ops
