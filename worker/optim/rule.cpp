#include "worker/optim/rule.h"

#include "common/base/progress.h"
#include "worker/ops/dispatch.h"

namespace hone::optim {
namespace {

// `of` is the same rank's part of the tensor, with its shape as a rule would see all of it.
models::TensorShard shard_of(const State& state, const models::TensorShard& of) {
  using enum State::Form;
  constexpr std::int64_t kGroup = kernels::kCodeGroup;
  models::TensorShard shard = models::TensorShard::whole(of.name + "." + state.name, state.tensor);
  if (state.form == kWhole || of.values.numel() == of.whole_count()) return shard;
  if (state.form != kLikeTheTensor && of.begin % kGroup != 0)
    refuse(
        "8-bit state cannot be divided within {}, which does not begin at a multiple of {} values; "
        "use zero_stage 0",
        of.name, kGroup);
  const std::int64_t groups = (of.whole_count() + kGroup - 1) / kGroup;
  shard.shape = state.form == kCodes    ? std::vector{groups, kGroup}
                : state.form == kScales ? std::vector{groups}
                                        : of.shape;
  shard.begin = state.form == kScales ? of.begin / kGroup : of.begin;
  return shard;
}

class ByTensor final : public Optimizer {
 public:
  ByTensor(const Setup& setup, const RuleMaker& make) {
    for (const models::View& view : setup.parameters.trained_views()) {
      const models::Parameter& parameter = *view.parameter;
      const ops::Trained& own = setup.parameters.units()[parameter.unit].own;
      models::TensorShard master = setup.parameters.master_of(view);
      master.shape = master.own_shape();
      master.transposed = false;
      const auto in = [&](const Tensor& buffer) {
        const Tensor values = setup.parameters.shard_of(view, buffer).values;
        return values.numel() == master.whole_count() ? master.shaped(values) : values;
      };
      const ops::Trained tensor{in(own.master), in(own.working), in(own.gradient)};
      const bool is_linear = parameter.is_added() || parameter.module->is_product();
      entries_.emplace_back(
          master, parameter.unit, parameter.relative_rate, tensor,
          make({is_linear ? arch::parent_of(view.name) : "", parameter.is_embedding(),
                tensor.master, parameter.decays() ? setup.spec.weight_decay() : 0,
                master.whole_count()}));
    }
    // What cannot be saved is refused now.
    ByTensor::state();
  }

  bool begin_step() override {
    bool has_moved = false;
    for (const Entry& entry : entries_) has_moved |= entry.rule->begin_step(entry.tensor);
    return has_moved;
  }

  bool reads_step() const override {
    return std::ranges::any_of(entries_,
                               [](const Entry& entry) { return entry.rule->reads_step(); });
  }

  void update(std::size_t unit, const Step& step) override {
    for (const Entry& entry : entries_) {
      if (entry.unit != unit) continue;
      note_progress();
      if (!step.is_skipped) {
        entry.rule->update(entry.tensor, step.at(entry.relative_rate));
      } else {
        entry.rule->skip_step(entry.tensor);
        entry.tensor.gradient.zero_();
      }
    }
  }

  models::TensorShards state() const override {
    models::TensorShards shards;
    for (const Entry& entry : entries_) {
      for (const State& state : entry.rule->state())
        shards.push_back(shard_of(state, entry.master));
    }
    return shards;
  }

 private:
  struct Entry {
    models::TensorShard master;
    std::size_t unit;
    double relative_rate;
    ops::Trained tensor;
    std::unique_ptr<Rule> rule;
  };
  std::vector<Entry> entries_;
};

}  // namespace

void Rule::update(const ops::Trained& tensor, const Step& step) {
  move(tensor.master, tensor.gradient.div_(step.on_device.divisor), step);
  tensor.working.copy_(tensor.master);
  tensor.gradient.zero_();
}

std::unique_ptr<Optimizer> by_tensor(const Setup& setup, const RuleMaker& make) {
  return std::make_unique<ByTensor>(setup, make);
}

}  // namespace hone::optim
