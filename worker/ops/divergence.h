#pragma once

#include "worker/ops/autograd.h"

namespace hone::ops {

struct DivergenceOptions {
  // 0 is KL(teacher || student), and 1 is KL(student || teacher). Between them it is
  // beta KL(teacher || m) + (1 - beta) KL(student || m), for m = beta teacher + (1 - beta) student.
  double beta = 1;
  // It divides both models' logits, after their caps.
  double temperature = 1;
  double student_cap = 0;
  double teacher_cap = 0;
};

// [rows, 2] in fp32: each row's divergence, and the student's entropy. The student's logits are
// overwritten as by `cross_entropy_`, and `row_scales`, if defined, are as in RowExtras.
Tensor divergence_(const KernelPlan& plan, const Tensor& student, const Tensor& teacher,
                   const DivergenceOptions& options, const Tensor& scale, const Tensor& row_scales);

}  // namespace hone::ops
