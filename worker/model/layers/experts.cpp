#include "worker/ops/experts.h"

#include "worker/model/layers/layer.h"

namespace hone::models {
namespace {

constexpr Slot kRouterLoad{Slot::Kind::kRouterLoad};

Tensor normed(const std::optional<Norm>& norm, const Tensor& x, const Batch& batch) {
  return norm ? norm->forward(x, batch) : x;
}

class Router {
 public:
  Router(const arch::Router& described, const Scope& scope)
      : described_(described),
        logits_(scope.linear(described.logits)),
        expert_scales_(scope.tensor(described.expert_scales)) {
    if (described.norm_weight)
      norm_ = {{.weight = scope.tensor(described.norm_weight), .epsilon = described.norm_epsilon}};
  }

  ops::Routes forward(const Tensor& x, Slots& slots, const Batch& batch) const {
    Tensor logits = logits_.forward(normed(norm_, x, batch), batch);
    if (described_.scale != 1) logits = logits * described_.scale;
    ops::Routes routes = ops::route(
        batch.plan, logits, {described_.top_k, described_.renormalises, batch.sums_router_load});
    if (batch.sums_router_load) {
      const Tensor load = batch.repeats.defined()
                              ? ops::repeated_load(logits, routes, batch.repeats.to(at::kFloat))
                              : at::stack({routes.counts, routes.probabilities});
      Tensor& sum = slots[kRouterLoad];
      sum = sum.defined() ? sum + load : load;
    }
    if (expert_scales_) {
      // The backward pass of a look-up in rows of their own adds nothing atomically.
      const Tensor scales = ops::tracked(*expert_scales_).to(at::kFloat).expand({x.size(0), -1});
      routes.weights = routes.weights * scales.gather(1, routes.picks.to(at::kLong));
    }
    return routes;
  }

 private:
  const arch::Router& described_;
  std::optional<Norm> norm_;
  const Linear& logits_;
  const ops::Weight* expert_scales_;
};

class SharedExpert {
 public:
  SharedExpert(const arch::SharedExpert& described, const Scope& scope)
      : mlp_(make_layer(described.mlp, scope)),
        before_(scope.norm(described.before)),
        after_(scope.norm(described.after)),
        gate_(described.gate ? &scope.linear(*described.gate) : nullptr) {}

  Tensor forward(const Tensor& x, Slots& slots, const Batch& batch) const {
    const Tensor out =
        normed(after_, mlp_->forward(normed(before_, x, batch), slots, batch), batch);
    return gate_ ? out * gate_->forward(x, batch).sigmoid() : out;
  }

 private:
  std::unique_ptr<Layer> mlp_;
  std::optional<Norm> before_;
  std::optional<Norm> after_;
  const Linear* gate_;
};

// An adapter is attached after the layers are made, so this is put together for each pass.
ops::StackedProjection stacked(const Linear& stack, const ops::Weight* bias, const Batch& batch) {
  ops::StackedProjection projection{stack.projection.weight, stack.projection.packed, bias};
  if (batch.without_adapter) return projection;
  const auto* of_guest = batch.guests.empty() ? nullptr : batch.guests.front().terms_for(stack);
  for (const ops::LowRank& term : of_guest ? *of_guest : stack.projection.low_rank) {
    projection.down = term.down;
    projection.up = term.ups.front().weight;
    projection.scale = term.scale;
  }
  return projection;
}

class Experts final : public Layer {
 public:
  Experts(const arch::Experts& described, const Scope& scope)
      : count_(described.count()),
        gate_(described.clamps                                  ? ops::Gate::kClamped
              : described.activation == arch::Activation::kSilu ? ops::Gate::kSilu
                                                                : ops::Gate::kGeluTanh),
        router_(described.router, scope),
        gate_up_(scope.linear(described.gate_up)),
        down_(scope.linear(described.down)),
        gate_up_bias_(scope.tensor(described.gate_up_bias)),
        down_bias_(scope.tensor(described.down_bias)),
        before_(scope.norm(described.before)),
        after_(scope.norm(described.after)) {
    if (described.shared) shared_.emplace(*described.shared, scope);
  }

  Tensor forward(const Tensor& given, Slots& slots, const Batch& batch) const override {
    const auto adapts_experts = [&](const GuestUse& guest) {
      return guest.terms_for(gate_up_) || guest.terms_for(down_);
    };
    if (batch.guests.size() > 1 && std::ranges::any_of(batch.guests, adapts_experts))
      return forward_each_guest(given, slots, batch);
    // Several products read it, so none may take the room after its rows for wide_lora.
    const Tensor x = given.contiguous();
    const ops::Routes routes = router_.forward(x, slots, batch);
    const ops::Experts experts{count_, stacked(gate_up_, gate_up_bias_, batch),
                               stacked(down_, down_bias_, batch), gate_};
    const Tensor out = normed(
        after_, ops::mix_experts(batch.plan, normed(before_, x, batch), routes, experts), batch);
    return shared_ ? out + shared_->forward(x, slots, batch) : out;
  }

  void declare_slots(const Batch& batch, SlotUse& use) const override {
    if (!batch.sums_router_load) return;
    use.reads.insert(kRouterLoad);
    use.writes.insert(kRouterLoad);
  }

 private:
  // A grouped product takes one adapter.
  Tensor forward_each_guest(const Tensor& x, Slots& slots, const Batch& batch) const {
    Tensor out = x.new_empty(x.sizes());
    for (const auto& [terms, rows] : batch.guests) {
      Batch own{.plan = batch.plan};
      own.guests.push_back({terms});
      out.index_copy_(0, rows, forward(x.index_select(0, rows), slots, own));
    }
    return out;
  }

  std::int64_t count_;
  ops::Gate gate_;
  Router router_;
  const Linear& gate_up_;
  const Linear& down_;
  const ops::Weight* gate_up_bias_;
  const ops::Weight* down_bias_;
  std::optional<Norm> before_;
  std::optional<Norm> after_;
  std::optional<SharedExpert> shared_;
};

}  // namespace

std::unique_ptr<Layer> make_layer(const arch::Experts& described, const Scope& scope) {
  return std::make_unique<Experts>(described, scope);
}

}  // namespace hone::models
