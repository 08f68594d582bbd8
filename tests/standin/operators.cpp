// Every other operator on the stand-in device: it is held to a GPU's rules, and then run by its
// twin or by the CPU's kernel, on the device's own memory.
#include <torch/library.h>

#include "tests/standin/machine.h"
#include "tests/standin/memory.h"
#include "tests/standin/twins.h"

namespace hone::standin {
namespace {

// A GPU's softmax can widen fp16 as it reads, which the CPU's cannot.
template <Tensor (*kSoftmax)(const Tensor&, std::int64_t, bool)>
Results softmax(const Call& call) {
  const Tensor out = call.tensor("out");
  return {
      out.copy_(kSoftmax(call.tensor("self").to(out.scalar_type()), call["dim"].toInt(), false))};
}

const Twins& twins() {
  static const Twins kAll = [] {
    Twins all = {{"aten::_softmax.out", softmax<at::_softmax>},
                 {"aten::_log_softmax.out", softmax<at::_log_softmax>}};
    all.merge(product_twins());
    all.merge(attention_twins());
    return all;
  }();
  return kAll;
}

// The host must have the values to go on, or to know the result's shape.
bool makes_host_wait(const c10::OperatorHandle& op, const std::string& name) {
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape) ||
         name.starts_with("aten::_linalg_svd");
}

// A broadcast value is read once. So is an output written, unless the operator also reads it.
std::int64_t bytes_in(const Tensor& tensor) {
  auto bytes = static_cast<std::int64_t>(tensor.itemsize());
  for (std::int64_t axis = 0; axis < tensor.dim(); ++axis)
    bytes *= tensor.stride(axis) == 0 ? 1 : tensor.size(axis);
  return tensor.numel() == 0 ? 0 : bytes;
}

class Launch {
 public:
  Launch(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op),
        name_(c10::toString(op.operator_name())),
        given_(torch::jit::pop(stack, op.schema().arguments().size())) {
    for (const c10::IValue& argument : given_) {
      argument.visit([&](const c10::IValue& value) {
        if (value.isTensor() && value.toTensor().defined()) note_device(value.toTensor());
        return value.isTensor();
      });
    }
  }

  Results run() {
    const c10::DeviceGuard on_its_card(device_.value_or(current_stream().device()));
    work_ = enqueue(current_stream());
    const Fault fault = meet_fault(name_);
    if (makes_host_wait(op_, name_)) wait_for(current_stream(), name_);
    for (const c10::IValue& argument : given_) on_cpu_.push_back(to_cpu(argument));

    Results results = on_cpu_;
    if (const auto twin = twins().find(name_); twin != twins().end()) {
      results =
          twin->second({op_.schema(), on_cpu_, kCards[current_stream().device_index()].capability});
    } else {
      op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &results);
    }
    if (fault == Fault::kWrong) results.front().toTensor().mul_(1.5);
    for (std::size_t index = 0; index < results.size(); ++index)
      results[index] = to_device(results[index], op_.schema().returns()[index].alias_info());
    charge(name_, looks_rows_up() ? 2 * bytes_in(results.front().toTensor()) : bytes_,
           fault == Fault::kSlow);
    return results;
  }

 private:
  // A scalar from the host becomes an argument of the kernel, but only of an elementwise one.
  void note_device(const Tensor& tensor) {
    if (tensor.is_cpu() && tensor.dim() == 0 && op_.hasTag(at::Tag::pointwise)) return;
    TORCH_CHECK(tensor.is_cuda() && device_.value_or(tensor.device()) == tensor.device(),
                "Expected all tensors to be on the same device, but ", name_, " has one on ",
                tensor.device());
    device_ = tensor.device();
  }

  // These touch only some of their first argument.
  bool looks_rows_up() const {
    return name_ == "aten::index_select" || name_ == "aten::gather.out";
  }

  c10::IValue to_cpu(const c10::IValue& value) {
    if (value.isDevice()) return at::Device(at::kCPU);
    if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_cuda()) {
      bytes_ += bytes_in(value.toTensor());
      return reachable(value.toTensor(), work_);
    }
    if (!value.isList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue& element : value.toListRef()) list.push_back(to_cpu(element));
    return list;
  }

  c10::IValue to_device(const c10::IValue& result, const c10::AliasInfo* alias) {
    TORCH_CHECK(!result.isTensorList() && (!alias || alias->isWrite()),
                "the stand-in device lacks ", name_);
    if (!result.isTensor() || !result.toTensor().defined()) return result;
    const Tensor& values = result.toTensor();
    Tensor target;
    for (std::size_t index = 0; alias && index < given_.size(); ++index) {
      const c10::AliasInfo* other = op_.schema().arguments()[index].alias_info();
      if (other && *other == *alias) target = given_[index].toTensor();
    }
    if (target.defined() && target.numel() > 0) return target;
    target = target.defined() ? target.resize_(values.sizes())
                              : at::empty_like(values, current_stream().device());
    bytes_ += bytes_in(reachable(target, work_).copy_(values));
    return target;
  }

  const c10::OperatorHandle& op_;
  std::string name_;
  Results given_;
  Results on_cpu_;
  std::optional<at::Device> device_;
  Ticket work_;
  std::int64_t bytes_ = 0;
};

void run_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto lock = lock_machine();
  const at::AutoDispatchBelowADInplaceOrView without_autograd;
  for (c10::IValue& result : Launch(op, *stack).run()) stack->push_back(std::move(result));
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_operator>());
}

// LibTorch has a kernel of its own for every device that names none, which the fallback would not
// replace.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  for (const char* name : {"_grouped_mm", "convolution", "convolution_backward"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_operator>());
}

}  // namespace
}  // namespace hone::standin
