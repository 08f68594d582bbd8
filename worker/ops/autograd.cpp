#include "worker/ops/autograd.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "worker/ops/transfer.h"

namespace hone::ops {
namespace {

using torch::autograd::AutogradContext;

struct Closure : torch::CustomClassHolder {
  std::function<Tensors(const Tensors&)> backward;
  // Autograd is given only the inputs that are defined.
  std::vector<bool> defined;
  bool anchored = false;
};

struct Recorded : torch::autograd::Function<Recorded> {
  static Tensors forward(AutogradContext* context, at::TensorList /*inputs*/,
                         const std::function<Recording()>* run,
                         const c10::intrusive_ptr<Closure>* closure) {
    Recording recording = (*run)();
    (*closure)->backward = std::move(recording.backward);
    context->saved_data["closure"] = c10::IValue::make_capsule(*closure);
    context->set_materialize_grads(false);
    return recording.outputs;
  }

  static Tensors backward(AutogradContext* context, const Tensors& d_outputs) {
    const auto closure =
        c10::static_intrusive_pointer_cast<Closure>(context->saved_data["closure"].toCapsule());
    // Taking the function frees what it holds now, and not when the whole graph goes.
    Tensors d_inputs = std::exchange(closure->backward, nullptr)(d_outputs);
    d_inputs.resize(closure->defined.size());
    Tensors gradients;
    for (std::size_t i = 0; i < d_inputs.size(); ++i) {
      if (closure->defined[i]) gradients.push_back(d_inputs[i]);
    }
    // None for the anchor, `run` and `closure`.
    gradients.resize(gradients.size() + (closure->anchored ? 3 : 2));
    return gradients;
  }
};

}  // namespace

Tensors record(const Tensors& inputs, bool trains_weights,
               const std::function<Recording()>& forward) {
  if (!at::GradMode::is_enabled()) return forward().outputs;

  const auto closure = c10::make_intrusive<Closure>();
  Tensors present;
  for (const Tensor& input : inputs) {
    closure->defined.push_back(input.defined());
    if (input.defined()) present.push_back(input);
  }
  // Autograd leaves out a node unless one of its inputs requires a gradient, so it is given one.
  closure->anchored = trains_weights && std::ranges::none_of(present, &Tensor::requires_grad);
  if (closure->anchored) {
    present.push_back(at::empty({0}, present.front().options().dtype(at::kFloat)).requires_grad_());
  }
  return Recorded::apply(at::TensorList(present), &forward, &closure);
}

Tensor tracked(const Weight& weight) {
  if (!weight.trained()) return weight.value;
  return record({weight.value}, true, [&]() -> Recording {
    return {{weight.value.detach()}, [grad = weight.grad](const Tensors& d) {
              if (d[0].defined()) grad.add_(d[0]);
              return Tensors{};
            }};
  })[0];
}

Tensors recomputed(const Tensors& inputs, const std::function<Tensors(const Tensors&)>& forward,
                   bool on_host) {
  if (!at::GradMode::is_enabled()) return forward(inputs);
  const at::Device device = inputs.front().device();
  Tensors kept = inputs;
  if (on_host) {
    // Both copies are on the stream of the work, so each follows what it depends on.
    const Tensor& first = inputs.front();
    kept.front() = host_buffer(first.sizes(), first.scalar_type(), device)
                       .copy_(first.detach(), /*non_blocking=*/true)
                       .requires_grad_(first.requires_grad());
  }
  const auto backward = [kept, device, forward](const Tensors& d_outputs) {
    const at::AutoGradMode with_gradients(true);
    Tensors leaves;
    for (const Tensor& input : kept) {
      leaves.push_back(input.defined() ? input.detach()
                                             .to(device, /*non_blocking=*/true)
                                             .requires_grad_(input.requires_grad())
                                       : input);
    }
    const Tensors outputs = forward(leaves);
    Tensors roots;
    Tensors d_roots;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (!outputs[i].requires_grad() || !d_outputs[i].defined()) continue;
      roots.push_back(outputs[i]);
      d_roots.push_back(d_outputs[i]);
    }
    if (!roots.empty()) torch::autograd::backward(roots, d_roots);
    for (Tensor& leaf : leaves) leaf = leaf.defined() ? leaf.grad() : leaf;
    return leaves;
  };
  return record(inputs, true, [&] { return Recording{forward(inputs), backward}; });
}

}  // namespace hone::ops
