// The layers that run a description: a class for each kind of arch::Op, and none for a family.
#pragma once

#include "worker/model/layers/modules.h"
#include "worker/model/layers/slots.h"

namespace hone::models {

class Layer {
 public:
  virtual ~Layer() = default;

  // `x` and the result are [tokens, width].
  virtual Tensor forward(const Tensor& x, Slots& slots, const Batch& batch) const = 0;
  // Adds those that `forward` reads and writes for this batch.
  virtual void declare_slots(const Batch& /*batch*/, SlotUse& /*use*/) const {}
};

// The description and the scope's modules must outlive the layer.
std::unique_ptr<Layer> make_layer(const arch::Attention& described, const Scope& scope);
std::unique_ptr<Layer> make_layer(const arch::CrossAttention& described, const Scope& scope);
std::unique_ptr<Layer> make_layer(const arch::DeltaNet& described, const Scope& scope);
std::unique_ptr<Layer> make_layer(const arch::Mlp& described, const Scope& scope);
std::unique_ptr<Layer> make_layer(const arch::Experts& described, const Scope& scope);
std::unique_ptr<Layer> make_layer(const arch::Convolution& described, const Scope& scope);
std::unique_ptr<Layer> make_layer(const arch::CellAttention& described, const Scope& scope);
// It gives a quarter of the rows.
std::unique_ptr<Layer> make_layer(const arch::Downsampling& described, const Scope& scope);

// Layers with their norms and dropouts, as arch::Sublayer has them.
class Block {
 public:
  Block(const arch::Block& described, const Scope& scope, const Scope& of_stack, arch::Role role,
        std::size_t unit);

  Hidden forward(Hidden hidden, Slots& slots, const Batch& batch) const;
  SlotUse slot_use(const Batch& batch) const;
  arch::Role role() const { return role_; }
  std::size_t unit() const { return unit_; }

 private:
  struct Sublayer {
    std::unique_ptr<Layer> layer;
    std::optional<Norm> before;
    std::optional<Norm> after;
    std::optional<Norm> after_sum;
    ops::Dropout dropout;
    double scale;
    const ops::Weight* gain;
  };

  std::unique_ptr<Layer> downsampling_;
  std::vector<Sublayer> sublayers_;
  const ops::Weight* output_scale_;
  arch::Role role_;
  std::size_t unit_;
};

// Those that the stack runs. It is one of the model's own.
std::vector<Block> make_blocks(const arch::Architecture& model, const arch::Stack& stack,
                               const Modules& modules);

Tensor activate(const Tensor& x, arch::Activation activation);

}  // namespace hone::models
