// The layers that run a description: a class for each kind of arch::Op, and none for a family.
#pragma once

#include "worker/model/layers/modules.h"

namespace hone::models {

class Layer {
 public:
  virtual ~Layer() = default;

  // `x` and the result are [tokens, width]. `encoded` is the encoder's output. It is undefined
  // outside a decoder that has an encoder, and once the batch's cache holds the sources.
  virtual Tensor forward(const Tensor& x, const Tensor& encoded, const Batch& batch) const = 0;
};

// The description and the scope's modules must outlive the layer.
std::unique_ptr<Layer> make_layer(const arch::Attention& described, const Scope& scope);
std::unique_ptr<Layer> make_layer(const arch::CrossAttention& described, const Scope& scope);
std::unique_ptr<Layer> make_layer(const arch::Mlp& described, const Scope& scope);

// Layers with their norms and dropouts, as arch::Sublayer has them.
class Block {
 public:
  Block(const arch::Block& described, const Scope& scope, arch::Role role, std::size_t unit);

  Hidden forward(Hidden hidden, const Tensor& encoded, const Batch& batch) const;
  arch::Role role() const { return role_; }
  std::size_t unit() const { return unit_; }

 private:
  struct Sublayer {
    std::unique_ptr<Layer> layer;
    std::optional<Norm> before;
    std::optional<Norm> after;
    std::optional<Norm> after_sum;
    ops::Dropout dropout;
  };

  std::vector<Sublayer> sublayers_;
  arch::Role role_;
  std::size_t unit_;
};

// Those that the stack runs. It is one of the model's own.
std::vector<Block> make_blocks(const arch::Architecture& model, const arch::Stack& stack,
                               const Modules& modules);

}  // namespace hone::models
