#include <cmath>

#include "worker/model/layers/layer.h"

namespace hone::models {
namespace {

class CellAttention final : public Layer {
 public:
  CellAttention(const arch::CellAttention& described, const Scope& scope)
      : context_(scope.linear(described.context)),
        input_(scope.linear(described.input)),
        query_(described.query, scope),
        output_(scope.linear(described.output)),
        heads_(described.heads),
        norm_(scope.norm(described.norm)),
        mlp_(make_layer(described.mlp, scope)) {
    for (const arch::CellAttention::Map& map : described.maps)
      maps_.push_back({scope.tensor(map.positions), {map.key, scope}, {map.value, scope}});
  }

  Tensor forward(const Tensor& x, Slots& slots, const Batch& batch) const override {
    const Tensor context = context_.forward(slots.at({Slot::Kind::kImageContext}), batch);
    const Tensor states = input_.forward(at::cat({x, context}, 1), batch);
    const Tensor attended =
        output_.forward(attend(query_.forward(states, batch), slots, batch), batch);
    return mlp_->forward(norm_.forward(Hidden{attended, states}, batch).out, slots, batch);
  }

  void declare_slots(const Batch& /*batch*/, SlotUse& use) const override {
    use.reads.insert({Slot::Kind::kImageContext});
    for (std::size_t index = 0; index < maps_.size(); ++index)
      use.reads.insert({Slot::Kind::kCellFeatures, index});
  }

 private:
  struct Projection {
    Projection(const arch::CellAttention::Projection& described, const Scope& scope)
        : norm(scope.norm(described.norm)), linear(&scope.linear(described.linear)) {}

    Tensor forward(const Tensor& x, const Batch& batch) const {
      return linear->forward(norm.forward(x, batch), batch);
    }

    Norm norm;
    const Linear* linear;
  };
  struct Map {
    const ops::Weight* positions;
    Projection key;
    Projection value;
  };

  // With one query and a few keys a cell, there is no matrix to multiply, and memory sets the pace.
  Tensor attend(const Tensor& queries, const Slots& slots, const Batch& batch) const {
    const std::int64_t cells = queries.size(0);
    const auto by_head = [&](const Tensor& rows) {
      return rows.reshape({cells, -1, heads_, queries.size(1) / heads_});
    };
    const Tensor query = by_head(queries);
    ops::Tensors scores;
    ops::Tensors values;
    for (std::size_t index = 0; const Map& map : maps_) {
      Tensor features = slots.at({Slot::Kind::kCellFeatures, index++});
      if (map.positions)
        features =
            (features.reshape({cells, -1}) + ops::tracked(*map.positions)).view(features.sizes());
      scores.push_back(
          (by_head(map.key.forward(features, batch)) * query).sum(3, false, at::kFloat));
      values.push_back(by_head(map.value.forward(features, batch)));
    }
    const Tensor scaled = at::cat(scores, 1) / std::sqrt(query.size(3));
    const Tensor weights =
        (scaled + batch.cell_mask.unsqueeze(2)).softmax(1).to(queries.scalar_type());
    Tensor out;
    for (std::int64_t first = 0; const Tensor& own : values) {
      const Tensor part =
          (own * weights.narrow(1, first, own.size(1)).unsqueeze(3)).sum(1, false, at::kFloat);
      out = out.defined() ? out + part : part;
      first += own.size(1);
    }
    return out.flatten(1).to(queries.scalar_type());
  }

  const Linear& context_;
  const Linear& input_;
  Projection query_;
  std::vector<Map> maps_;
  const Linear& output_;
  std::int64_t heads_;
  Norm norm_;
  std::unique_ptr<Layer> mlp_;
};

}  // namespace

std::unique_ptr<Layer> make_layer(const arch::CellAttention& described, const Scope& scope) {
  return std::make_unique<CellAttention>(described, scope);
}

}  // namespace hone::models
