// What an operation needs to take its tuned path. Each is given the job's plan, and runs its plain
// twin unless the plan has its kernel and the sizes suit that.
#pragma once

#include "worker/kernels/host_generation.h"
#include "worker/ops/autograd.h"

namespace hone::ops {

// Whether the kernel is to be used on a matrix, whose width must suit it.
inline bool takes(const KernelPlan& plan, Kernel kernel, const Tensor& matrix,
                  std::int64_t width_multiple = kernels::kPack) {
  return plan.has(kernel) && matrix.size(-1) % width_multiple == 0;
}

// An uninitialised matrix for a kernel to write, which a linear layer reads next. It has the plan's
// margin after each row, or under FP8 the room for its maxima after the last.
Tensor new_rows(const KernelPlan& plan, const Tensor& like, std::int64_t rows, std::int64_t width);
// Those maxima; null unless the matrix came from `new_rows` with them, and is as its kernel left
// it.
float* maxima_of(const Tensor& matrix);

// The arguments of a kernel.
kernels::Element element_of(const Tensor& tensor);
kernels::Stream stream_of(const Tensor& tensor);
// Null for an undefined tensor. Checks what the kernels assume: contiguity and alignment.
void* data_of(const Tensor& tensor);
inline float* floats_of(const Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<float>() : nullptr;
}
inline kernels::Rows rows_of(const Tensor& matrix) {
  return {matrix.data_ptr(), matrix.stride(0), maxima_of(matrix)};
}
// The tensor if a kernel can read it as rows with a stride, or else a copy.
Tensor as_rows(const Tensor& matrix);

// Among how many blocks a backward kernel divides its rows. Each keeps a part of the weight's
// gradient: enough to fill the largest device, and few enough that the parts stay in its cache.
inline std::int64_t backward_blocks(const KernelPlan& plan, std::int64_t rows) {
  return std::min<std::int64_t>(rows, plan.is_cpu ? 64 : 1024);
}

// Shares the items out among LibTorch's threads, unless `values` in all are too few to pay for it.
// A profile shows the work under the name of `kind`.
void in_parallel(const std::type_info& kind, std::int64_t items, std::int64_t values,
                 const std::function<void(kernels::host::Items)>& run);

// Starts a kernel that a CPU has too, where `matrix` lies. `items` are those of kernels/host.h.
template <class Args>
void run_kernel(const Args& args, const Tensor& matrix, std::int64_t items) {
  if (!matrix.is_cpu()) return launch(args, stream_of(matrix));
  in_parallel(typeid(Args), items, matrix.numel(),
              [&](kernels::host::Items some) { kernels::host::run(args, some); });
}

}  // namespace hone::ops
