// For each tuned operation, a use of it that goes forward and backward. The self-test and the unit
// tests run each under a plan that has its kernel and under the plain one, and compare.
#pragma once

#include "worker/self_test/trial.h"

namespace hone::self_test {

struct Size {
  std::int64_t rows;
  // A multiple of 16.
  std::int64_t width;
  // Which of the case's forms, such as with a residual or without. The first is the one to time.
  int form = 0;
};

// It may be run again and again, for timing.
using Operation = std::function<Tensors()>;

struct Case {
  Operation (*prepare)(Trial& trial, Size size);
  int forms;
  // The least difference to allow in any dtype, where a last bit may tip a value into another code.
  double least_tolerance = 0;
};

Case case_of(Kernel kernel);

}  // namespace hone::self_test
