#include "worker/ops/delta_net.h"

#include "worker/model/layers/layer.h"

namespace hone::models {
namespace {

class DeltaNet final : public Layer {
 public:
  DeltaNet(const arch::DeltaNet& described, const Scope& scope)
      : input_(scope.linear(described.input)),
        output_(scope.linear(described.output)),
        core_{.key_heads = described.key_heads,
              .value_heads = described.value_heads,
              .key_dim = described.key_dim,
              .value_dim = described.value_dim,
              .convolution = scope.linear(described.convolution).projection.weight,
              .a_log = scope.tensor(described.a_log),
              .dt_bias = scope.tensor(described.dt_bias),
              .norm = scope.norm(described.norm).weight,
              .epsilon = described.norm.epsilon} {}

  Tensor forward(const Tensor& x, Slots& /*slots*/, const Batch& batch) const override {
    return output_.forward(
        ops::delta_net(batch.plan, input_.forward(x, batch), core_, batch.sequences,
                       batch.cached ? &batch.cached->state_of(*this) : nullptr),
        batch);
  }

 private:
  const Linear& input_;
  const Linear& output_;
  ops::DeltaNet core_;
};

}  // namespace

std::unique_ptr<Layer> make_layer(const arch::DeltaNet& described, const Scope& scope) {
  return std::make_unique<DeltaNet>(described, scope);
}

}  // namespace hone::models
