// The loss of distillation, under the rules of kernels.h.
#pragma once

#include "worker/kernels/kernels.h"

namespace hone::kernels {

// As ops::divergence_ has it. The student's logits become the gradient, as in CrossEntropy.
struct Divergence {
  // Its rows may have any size.
  struct Logits {
    void* values;
    std::int64_t stride;
    float soft_cap;
  };

  Element element;
  std::int64_t rows;
  int vocabulary;
  float beta;
  float temperature;
  Logits student;
  Logits teacher;
  const float* scale;       // Null leaves the logits as they are.
  const float* row_scales;  // May be null.
  // [rows, 2]: the divergence, and the student's entropy.
  float* results;
};

void launch(const Divergence& args, Stream stream);

}  // namespace hone::kernels
