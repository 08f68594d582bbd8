#include "worker/ops/divergence.h"

#include "worker/kernels/divergence.h"
#include "worker/ops/dispatch.h"

namespace hone::ops {
namespace {

// `scales` are the rows' whole factors.
Tensor divergence_plain(const Tensor& student, const Tensor& teacher,
                        const DivergenceOptions& options, const Tensor& scales) {
  const auto log_probs = [&](const Tensor& logits, double cap) {
    const Tensor wide = logits.to(at::kFloat);
    return ((cap > 0 ? (wide / cap).tanh_().mul_(cap) : wide) / options.temperature).log_softmax(1);
  };
  const double beta = options.beta;
  const Tensor ours = log_probs(student, options.student_cap);
  const Tensor theirs = log_probs(teacher, options.teacher_cap);
  const Tensor yardstick = beta == 0 ? ours
                           : beta == 1
                               ? theirs
                               : at::logaddexp(ours + std::log1p(-beta), theirs + std::log(beta));
  const Tensor chances = ours.exp();
  const Tensor leads = (ours - yardstick).mul_(beta == 1 ? 1 : 1 - beta);
  const Tensor from_student = (chances * leads).sum(1, true);
  Tensor losses = from_student;
  if (beta < 1)
    losses = losses + (beta == 0 ? 1 : beta) * (theirs - yardstick).mul_(theirs.exp()).sum(1, true);
  Tensor results = at::cat({losses, -(chances * ours).sum(1, true)}, 1);
  if (!scales.defined()) return results;

  const Tensor gradient =
      beta == 0 ? chances - theirs.exp() : leads.sub_(from_student).mul_(chances);
  if (options.student_cap > 0)
    gradient.mul_(1 - (student.to(at::kFloat) / options.student_cap).tanh_().square_());
  student.copy_(gradient.mul_(scales.unsqueeze(1) / options.temperature));
  return results;
}

}  // namespace

Tensor divergence_(const KernelPlan& plan, const Tensor& student, const Tensor& teacher,
                   const DivergenceOptions& options, const Tensor& scale,
                   const Tensor& row_scales) {
  const std::int64_t rows = student.size(0);
  if (plan.has(Kernel::kDivergence)) {
    const auto logits_of = [](const Tensor& logits, double cap) {
      TORCH_CHECK(logits.stride(1) == 1, "the logits of a row must follow each other");
      return kernels::Divergence::Logits{logits.data_ptr(), logits.stride(0),
                                         static_cast<float>(cap)};
    };
    const Tensor alike = teacher.to(student.scalar_type());
    Tensor results = student.new_empty({rows, 2}, at::kFloat);
    launch(kernels::Divergence{.element = element_of(student),
                               .rows = rows,
                               .vocabulary = static_cast<int>(student.size(1)),
                               .beta = static_cast<float>(options.beta),
                               .temperature = static_cast<float>(options.temperature),
                               .student = logits_of(student, options.student_cap),
                               .teacher = logits_of(alike, options.teacher_cap),
                               .scale = floats_of(scale),
                               .row_scales = floats_of(row_scales),
                               .results = floats_of(results)},
           stream_of(student));
    return results;
  }
  Tensor scales;
  if (scale.defined()) scales = row_scales.defined() ? scale * row_scales : scale.expand({rows});
  // ATen shares a softmax out among its threads by rows.
  const std::int64_t count = std::max<std::int64_t>(plan.piece_values() / student.size(1), 4);
  Tensors results;
  for (std::int64_t first = 0; first < rows; first += count) {
    const auto piece_of = [&](const Tensor& all) {
      return all.defined() ? all.slice(0, first, first + count) : all;
    };
    results.push_back(
        divergence_plain(piece_of(student), piece_of(teacher), options, piece_of(scales)));
  }
  return at::cat(results);
}

}  // namespace hone::ops
