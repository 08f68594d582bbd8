// LibTorch's operators that only a GPU has, or that take other arguments there. Each twin refuses
// what the real one refuses or would get wrong, and then computes in fp32 on the CPU.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/function_schema.h>

#include <map>

namespace hone::standin {

using at::Tensor;
using Results = std::vector<c10::IValue>;

// The arguments by their names in the schema. The tensors are on the CPU, with the strides and the
// alignment that they have on the device.
struct Call {
  const c10::FunctionSchema& schema;
  c10::ArrayRef<c10::IValue> arguments;
  // The card's.
  int capability;

  const c10::IValue& operator[](const char* name) const {
    return arguments[schema.argumentIndexWithName(name).value()];
  }
  // Undefined for None.
  Tensor tensor(const char* name) const {
    return (*this)[name].isNone() ? Tensor() : (*this)[name].toTensor();
  }
};

// By names such as `aten::mm.out`.
using Twins = std::map<std::string, Results (*)(const Call&)>;
Twins product_twins();
Twins attention_twins();

inline bool is_half(const Tensor& tensor) {
  return tensor.scalar_type() == at::kHalf || tensor.scalar_type() == at::kBFloat16;
}

}  // namespace hone::standin
