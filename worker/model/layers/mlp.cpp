#include "worker/model/layers/layer.h"
#include "worker/ops/gate.h"

namespace hone::models {
namespace {

class Mlp final : public Layer {
 public:
  Mlp(const arch::Mlp& described, const Scope& scope)
      : up_(scope.linear(described.up)),
        down_(scope.linear(described.down)),
        activation_(described.activation),
        is_gated_(described.is_gated()),
        dropout_(scope.dropout(described.dropout)),
        layer_input_(described.layer_input) {}

  Tensor forward(const Tensor& x, Slots& slots, const Batch& batch) const override {
    Tensor wide = up_.forward(x, batch);
    if (layer_input_) wide = at::cat({wide, slots.at({Slot::Kind::kLayerInput, *layer_input_})}, 1);
    if (!is_gated_) {
      wide = activate(wide, activation_);
    } else if (activation_ == arch::Activation::kSilu) {
      wide = ops::gated(batch.plan, wide, ops::Gate::kSilu);
    } else if (activation_ == arch::Activation::kGeluTanh) {
      wide = ops::gated(batch.plan, wide, ops::Gate::kGeluTanh);
    } else {
      const ops::Tensors halves = wide.chunk(2, 1);
      wide = activate(halves[0], activation_) * halves[1];
    }
    return down_.forward(ops::dropout(batch.plan, wide, dropout_, batch.token_keys), batch);
  }

  void declare_slots(const Batch& /*batch*/, SlotUse& use) const override {
    if (layer_input_) use.reads.insert({Slot::Kind::kLayerInput, *layer_input_});
  }

 private:
  const Linear& up_;
  const Linear& down_;
  arch::Activation activation_;
  bool is_gated_;
  ops::Dropout dropout_;
  std::optional<std::size_t> layer_input_;
};

}  // namespace

Tensor activate(const Tensor& x, arch::Activation activation) {
  using enum arch::Activation;
  if (activation == kSilu) return at::silu(x);
  if (activation == kTanh) return at::tanh(x);
  if (activation == kRelu) return at::relu(x);
  if (activation == kQuickGelu) return x * (1.702 * x).sigmoid_();
  return at::gelu(x, activation == kGeluTanh ? "tanh" : "none");
}

std::unique_ptr<Layer> make_layer(const arch::Mlp& described, const Scope& scope) {
  return std::make_unique<Mlp>(described, scope);
}

}  // namespace hone::models
