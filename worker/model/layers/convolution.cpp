#include <cmath>

#include "worker/model/layers/layer.h"

namespace hone::models {
namespace {

// [tiles, side, side, width]. Each sequence is a tile.
Tensor as_maps(const Tensor& x, const Batch& batch) {
  const std::int64_t tiles = std::ssize(batch.sequences.query_lengths);
  const std::int64_t side = *arch::side_of(x.size(0) / tiles);
  return x.contiguous().view({tiles, side, side, -1});
}

class Convolution final : public Layer {
 public:
  Convolution(const arch::Convolution& described, const Scope& scope)
      : depthwise_(scope.linear(described.depthwise).projection),
        size_(described.depthwise.filter.back()),
        norm_(scope.norm(described.norm)),
        mlp_(make_layer(described.mlp, scope)) {}

  // The maps stay channels last, which is what the fastest kernels take.
  Tensor forward(const Tensor& x, Slots& slots, const Batch& batch) const override {
    const at::ScalarType dtype = batch.plan.is_cpu ? at::kFloat : x.scalar_type();
    const Tensor filters =
        ops::tracked(*depthwise_.weight).to(dtype).reshape({-1, 1, size_, size_});
    const Tensor mixed = at::conv2d(as_maps(x.to(dtype), batch).permute({0, 3, 1, 2}), filters,
                                    ops::tracked(*depthwise_.bias).to(dtype), /*stride=*/1,
                                    /*padding=*/size_ / 2, /*dilation=*/1, /*groups=*/x.size(1));
    const Tensor rows = mixed.permute({0, 2, 3, 1}).reshape(x.sizes()).to(x.scalar_type());
    return mlp_->forward(norm_.forward(rows, batch), slots, batch);
  }

 private:
  const ops::Projection& depthwise_;
  std::int64_t size_;
  Norm norm_;
  std::unique_ptr<Layer> mlp_;
};

class Downsampling final : public Layer {
 public:
  Downsampling(const arch::Downsampling& described, const Scope& scope)
      : norm_(scope.norm(described.norm)), convolution_(scope.linear(described.convolution)) {}

  Tensor forward(const Tensor& x, Slots& /*slots*/, const Batch& batch) const override {
    const Tensor maps = as_maps(norm_.forward(x, batch), batch);
    const std::int64_t side = maps.size(1) / 2;
    const Tensor squares = maps.slice(1, 0, 2 * side)
                               .slice(2, 0, 2 * side)
                               .unflatten(2, {side, 2})
                               .unflatten(1, {side, 2});
    return convolution_.forward(squares.permute({0, 1, 3, 5, 2, 4}).reshape({-1, 4 * x.size(1)}),
                                batch);
  }

 private:
  Norm norm_;
  const Linear& convolution_;
};

}  // namespace

std::unique_ptr<Layer> make_layer(const arch::Convolution& described, const Scope& scope) {
  return std::make_unique<Convolution>(described, scope);
}

std::unique_ptr<Layer> make_layer(const arch::Downsampling& described, const Scope& scope) {
  return std::make_unique<Downsampling>(described, scope);
}

}  // namespace hone::models
