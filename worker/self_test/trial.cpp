#include "worker/self_test/trial.h"

#include <torch/csrc/autograd/autograd.h>

#include "worker/ops/random.h"

namespace hone::self_test {

Tensor Trial::noise(at::IntArrayRef shape, double deviation, std::optional<at::ScalarType> dtype) {
  const auto options = at::TensorOptions(device_).dtype(dtype.value_or(this->dtype()));
  if (purpose_ == Purpose::kTiming) return at::empty(shape, options).normal_(0, deviation);
  constexpr std::int64_t kGuard = 128;
  const Tensor values = at::randn(shape, ops::generator_for(++seed_)).mul_(deviation).view(-1);
  const Tensors parts = at::constant_pad_nd(values, {kGuard, kGuard}, NAN)
                            .to(options)
                            .split_with_sizes({kGuard, values.numel(), kGuard});
  guards_.insert(guards_.end(), {parts[0], parts[2]});
  return parts[1].view(shape).variable_data();
}

Tensor Trial::integers(std::int64_t count, std::int64_t end) {
  return at::randint(end, {count}, ops::generator_for(++seed_), at::kInt).to(device_);
}

Tensor Trial::input(at::IntArrayRef shape, double deviation) {
  return inputs_.emplace_back(noise(shape, deviation).requires_grad_());
}

const ops::Weight& Trial::weight(at::IntArrayRef shape, double deviation) {
  return weights_.emplace_back(ops::Weight{noise(shape, deviation), noise(shape, 1, at::kFloat)});
}

const ops::Weight& Trial::frozen(const Tensor& value, std::int64_t margin) {
  const Tensor stored = at::constant_pad_nd(value, {0, margin, 0, margin});
  return weights_.emplace_back(stored.slice(0, 0, value.size(0)).slice(1, 0, value.size(1)),
                               Tensor(), margin);
}

Tensors Trial::backward(Tensors outputs) {
  while (d_outputs_.size() < outputs.size())
    d_outputs_.push_back(noise(outputs[d_outputs_.size()].sizes()));
  torch::autograd::backward(outputs, d_outputs_);
  for (const Tensor& input : inputs_) outputs.push_back(std::exchange(input.mutable_grad(), {}));
  for (const ops::Weight& weight : weights_) {
    if (weight.trained()) outputs.push_back(weight.grad);
  }
  return outputs;
}

bool Trial::guards_hold() const {
  return std::ranges::all_of(
      guards_, [](const Tensor& guard) { return guard.cpu().isnan().all().item<bool>(); });
}

double difference(const Tensor& got, const Tensor& wanted) {
  if (got.sizes() != wanted.sizes() || got.scalar_type() != wanted.scalar_type()) return INFINITY;
  const Tensor exact = wanted.detach().cpu().to(at::kDouble);
  const Tensor error = got.detach().cpu().to(at::kDouble) - exact;
  const auto overall = (error.norm() / exact.norm().clamp_min(1e-30)).item<double>();
  const auto worst = (error.abs().max() / exact.abs().max().clamp_min(1e-30)).item<double>();
  return std::isnan(overall) ? INFINITY : std::max(overall, worst / 2);
}

}  // namespace hone::self_test
