// cuBLAS's products, by the checks of LibTorch 2.11's Blas.cpp, ScaledBlas.cpp and GroupedBlas.cpp.
#include "common/base/jobs.h"
#include "tests/standin/streams.h"
#include "tests/standin/twins.h"

namespace hone::standin {
namespace {

// The fast kernels move 16 bytes at a time along a matrix's contiguous side.
bool is_aligned(const Tensor& matrix) {
  const int along = matrix.stride(-1) == 1 ? -1 : -2;
  return reinterpret_cast<std::uintptr_t>(matrix.data_ptr()) % 16 == 0 &&
         matrix.size(along) % 8 == 0 && matrix.stride(-3 - along) % 8 == 0;
}

void check_operands(const Tensor& a, const Tensor& b, const Tensor& out) {
  TORCH_CHECK(a.scalar_type() == b.scalar_type(),
              "expected mat1 and mat2 to have the same dtype, but got: ", a.dtype(),
              " != ", b.dtype());
  TORCH_CHECK(a.is_floating_point() && a.itemsize() > 1, "products are not implemented for ",
              a.dtype());
  const bool is_thin = std::min({a.size(-2), a.size(-1), b.size(-1)}) < 8;
  if (is_half(a) && !is_thin && !(is_aligned(a) && is_aligned(b) && is_aligned(out)))
    ++counters().unaligned_products;
}

Tensor wide(const Tensor& values) {
  return values.scalar_type() == at::kDouble ? values : values.to(at::kFloat);
}

// Unless it is told not to, cuBLAS may split a long sum and add the parts in half precision.
Tensor multiply(const Tensor& a, const Tensor& b, const Tensor& out) {
  check_operands(a, b, out);
  const at::Context& context = at::globalContext();
  const auto option = a.scalar_type() == at::kHalf ? context.allowFP16ReductionCuBLAS()
                                                   : context.allowBF16ReductionCuBLAS();
  if (!is_half(out) || option != at::CuBLASReductionOption::AllowReducedPrecisionWithSplitK)
    return wide(a).matmul(wide(b));
  Tensor sum = at::zeros_like(out);
  const std::vector<Tensor> lefts = a.chunk(16, -1);
  const std::vector<Tensor> rights = b.chunk(16, -2);
  for (std::size_t part = 0; part < lefts.size(); ++part)
    sum += wide(lefts[part]).matmul(wide(rights[part]));
  return wide(sum);
}

Results mm(const Call& call) {
  const Tensor out = call.tensor("out");
  return {out.copy_(multiply(call.tensor("self"), call.tensor("mat2"), out))};
}

Results add_to(const Call& call) {
  const Tensor out = call.tensor("out");
  TORCH_CHECK(call.tensor("self").scalar_type() == out.scalar_type(),
              "self and out must have the same dtype");
  const Tensor sum =
      multiply(call.tensor("mat1"), call.tensor("mat2"), out) * call["alpha"].toScalar();
  if (call["beta"].toScalar().toDouble() != 0)
    sum.add_(wide(call.tensor("self")), call["beta"].toScalar());
  return {out.copy_(sum)};
}

Results addmm(const Call& call) {
  TORCH_CHECK(call.tensor("self").scalar_type() == call.tensor("mat1").scalar_type(),
              "self and mat2 must have the same dtype");
  return add_to(call);
}

Results addmm_into_fp32(const Call& call) {
  const Tensor a = call.tensor("mat1");
  TORCH_CHECK(call.capability >= (a.scalar_type() == at::kBFloat16 ? kAmpere : kTuring),
              "this card has no product from ", a.dtype(), " into fp32");
  const at::ScalarType wanted = call["out_dtype"].toScalarType();
  TORCH_CHECK(wanted == a.scalar_type() || (wanted == at::kFloat && is_half(a)),
              "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs");
  TORCH_CHECK(call.tensor("out").scalar_type() == wanted,
              "out_dtype must be the same as the dtype of the provided out tensor");
  return add_to(call);
}

Results scaled_mm(const Call& call) {
  const Tensor a = call.tensor("self");
  const Tensor b = call.tensor("mat2");
  const Tensor bias = call.tensor("bias");
  TORCH_CHECK(call.capability >= kAda, "_scaled_mm needs compute capability 8.9 or later");
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && a.size(1) == b.size(0),
              "mat1 and mat2 shapes cannot be multiplied");
  TORCH_CHECK(at::isFloat8Type(a.scalar_type()) && at::isFloat8Type(b.scalar_type()),
              "both matrices must be Float8");
  TORCH_CHECK(a.scalar_type() != at::kFloat8_e5m2 || b.scalar_type() != at::kFloat8_e5m2,
              "two Float8_e5m2 matrices cannot be multiplied");
  TORCH_CHECK(b.size(0) % 16 == 0 && b.size(1) % 16 == 0, "mat2's shape must be divisible by 16");
  TORCH_CHECK(a.stride(1) == 1 && b.stride(0) == 1,
              "only a row-major times a column-major matrix is supported");
  for (const Tensor& scale : {call.tensor("scale_a"), call.tensor("scale_b")})
    TORCH_CHECK(scale.numel() == 1 && scale.scalar_type() == at::kFloat,
                "a scale must be one fp32 value");
  const at::ScalarType dtype =
      call["out_dtype"].toOptional<at::ScalarType>().value_or(a.scalar_type());
  const Tensor product = wide(a).mm(wide(b)) * (call.tensor("scale_a") * call.tensor("scale_b"));
  if (!bias.defined()) return {product.to(dtype)};
  TORCH_CHECK(is_half(bias) && bias.scalar_type() == dtype && bias.numel() == b.size(1),
              "a bias must have a value for each column, in the half-precision type of the result");
  return {product.add_(wide(bias)).to(dtype)};
}

void check_grouped_operand(const Tensor& matrix) {
  TORCH_CHECK(reinterpret_cast<std::uintptr_t>(matrix.data_ptr()) % 16 == 0,
              "expected data_ptr to be aligned to 16 bytes");
  const int along = matrix.stride(-2) == 1 && matrix.stride(-1) >= matrix.size(-2) ? -2 : -1;
  const std::int64_t stride = matrix.stride(-3 - along);
  TORCH_CHECK(matrix.stride(along) == 1 && stride >= matrix.size(along), "Invalid strides/sizes");
  TORCH_CHECK(stride * matrix.element_size() % 16 == 0, "strides should be multiple of 16 bytes");
}

// Only for groups of rows, each with its matrix.
Results grouped_mm(const Call& call) {
  const Tensor a = call.tensor("self");
  const Tensor b = call.tensor("mat2");
  const Tensor ends = call.tensor("offs");
  // The real one would go on, a group at a time.
  TORCH_CHECK((call.capability / 10 == 9 || call.capability / 10 == 10) &&
                  a.scalar_type() == at::kBFloat16 && b.scalar_type() == at::kBFloat16,
              "_grouped_mm makes the host wait, except in bf16 on compute capability 9 or 10");
  TORCH_CHECK(a.dim() == 2 && b.dim() == 3 && a.size(1) == b.size(1),
              "contraction dimension of mat_a and mat_b must match");
  check_grouped_operand(a);
  check_grouped_operand(b);
  TORCH_CHECK(ends.defined() && ends.dim() == 1 && ends.scalar_type() == at::kInt,
              "Offsets have to be int32");
  TORCH_CHECK(ends.size(0) == b.size(0), "matrix batch sizes have to match");
  TORCH_CHECK(ends.size(0) < 1024, "Can't process more than 1024 groups");
  TORCH_CHECK(call["bias"].isNone(), "Bias not supported yet");
  TORCH_CHECK(
      call["out_dtype"].toOptional<at::ScalarType>().value_or(at::kBFloat16) == at::kBFloat16,
      "Grouped gemm output dtype must match `mat_a` dtype");
  // Rows past the last group are not written.
  const Tensor out = a.new_full({a.size(0), b.size(2)}, NAN);
  for (std::int64_t group = 0, begin = 0; group < b.size(0); ++group) {
    const auto end = ends[group].item<std::int64_t>();
    TORCH_CHECK(begin <= end && end <= a.size(0),
                "expected offsets that rise and lie within mat_a");
    out.slice(0, begin, end).copy_(wide(a.slice(0, begin, end)).mm(wide(b[group])));
    begin = end;
  }
  return {out};
}

}  // namespace

Twins product_twins() {
  return {{"aten::mm.out", mm},
          {"aten::bmm.out", mm},
          {"aten::addmm.out", addmm},
          {"aten::addmm.dtype_out", addmm_into_fp32},
          {"aten::_scaled_mm", scaled_mm},
          {"aten::_grouped_mm", grouped_mm}};
}

}  // namespace hone::standin
