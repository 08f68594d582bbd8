// The kernels for a CPU, most with the arguments of kernels.h. On x86-64 they need AVX2.
//
// The work is divided into items, which threads may run in any ranges: the bytes do not depend on
// how they are shared out.
#pragma once

#include "worker/kernels/kernels.h"
#include "worker/kernels/nf4.h"

namespace hone::kernels::host {

struct Items {
  std::int64_t begin;
  std::int64_t end;
};

// An item is a row.
void run(const NormForward& args, Items items);
void run(const RopeForward& args, Items items);
void run(const SwigluForward& args, Items items);
void run(const SwigluBackward& args, Items items);
void run(const SigmoidGateForward& args, Items items);
void run(const SigmoidGateBackward& args, Items items);
void run(const CrossEntropy& args, Items items);
void run(const Dropout& args, Items items);
// An item is one of `blocks`.
void run(const NormBackward& args, Items items);
void run(const RopeBackward& args, Items items);
// An item is a block of codes.
void run(const Nf4Expand& args, Items items);
void run(const Mxfp4Expand& args, Items items);

}  // namespace hone::kernels::host
