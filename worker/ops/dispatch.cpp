#include "worker/ops/dispatch.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/TensorIterator.h>
#include <ATen/record_function.h>

namespace hone::ops {
namespace {

// Rows for FP8 are multiples of 32 bytes, so with 16 more no slice of another matrix is taken for
// one that has maxima.
constexpr std::int64_t kMaximaBytes = kernels::kMaxima * sizeof(float) + 16;

}  // namespace

Tensor new_rows(const KernelPlan& plan, const Tensor& like, std::int64_t rows, std::int64_t width) {
  // To autograd neither must be a view, since the rest of its storage is written too.
  if (plan.margin > 0)
    return like.new_empty({rows, width + plan.margin}).narrow(1, 0, width).variable_data();
  if (!plan.has(Kernel::kFp8) || width % kernels::kFp8Pack != 0)
    return like.new_empty({rows, width});
  const Tensor flat = like.new_empty({rows * width + kMaximaBytes / like.element_size()});
  flat.slice(0, rows * width).zero_();
  return flat.slice(0, 0, rows * width).view({rows, width}).variable_data();
}

float* maxima_of(const Tensor& matrix) {
  const bool has_them = matrix.storage().nbytes() == matrix.nbytes() + kMaximaBytes &&
                        matrix.size(-1) % kernels::kFp8Pack == 0 && matrix.storage_offset() == 0 &&
                        matrix.is_contiguous() && matrix._version() == 0;
  return has_them
             ? reinterpret_cast<float*>(static_cast<char*>(matrix.data_ptr()) + matrix.nbytes())
             : nullptr;
}

Tensor as_rows(const Tensor& matrix) {
  const bool suits = matrix.stride(1) == 1 && matrix.stride(0) % kernels::kPack == 0 &&
                     matrix.storage_offset() % kernels::kPack == 0;
  return suits ? matrix : matrix.clone(at::MemoryFormat::Contiguous);
}

// at::parallel_for is a template that only code compiled for OpenMP runs in parallel. An iterator's
// loop is compiled into LibTorch, whatever threads that was built for.
void in_parallel(const std::type_info& kind, std::int64_t items, std::int64_t values,
                 const std::function<void(kernels::host::Items)>& run) {
  RECORD_FUNCTION(kind.name(), c10::ArrayRef<const c10::IValue>());
  if (values < at::internal::GRAIN_SIZE) return run({0, items});
  const Tensor places = at::empty({items}, at::kByte);
  const auto* first = static_cast<const char*>(places.const_data_ptr());
  at::TensorIteratorConfig().add_const_input(places).build().for_each(
      [&](char** data, const std::int64_t* /*strides*/, std::int64_t count,
          std::int64_t /*lines*/) { run({data[0] - first, data[0] - first + count}); },
      /*grain_size=*/1);
}

kernels::Element element_of(const Tensor& tensor) {
  if (tensor.scalar_type() == at::kBFloat16) return kernels::Element::kBFloat16;
  if (tensor.scalar_type() == at::kHalf) return kernels::Element::kHalf;
  TORCH_CHECK(tensor.scalar_type() == at::kFloat, "no kernel takes ", tensor.scalar_type());
  return kernels::Element::kFloat;
}

kernels::Stream stream_of(const Tensor& tensor) {
  return at::accelerator::getCurrentStream(tensor.device().index()).native_handle();
}

void* data_of(const Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  TORCH_CHECK(
      tensor.is_contiguous() && reinterpret_cast<std::uintptr_t>(tensor.data_ptr()) % 16 == 0,
      "a kernel was given a tensor that is not contiguous and aligned");
  return tensor.data_ptr();
}

}  // namespace hone::ops
