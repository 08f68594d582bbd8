#include "worker/optim/rule.h"

#include "common/progress.h"

namespace hone::optim {
namespace {

class ByTensor final : public Optimizer {
 public:
  ByTensor(const Setup& setup, const RuleMaker& make) {
    for (const models::View& view : setup.parameters.trained_views()) {
      const models::Parameter& parameter = *view.parameter;
      const models::Unit& unit = setup.parameters.units()[parameter.unit];
      const auto in = [&](const Tensor& buffer) {
        return parameter.transposed ? view.in(buffer).t() : view.in(buffer);
      };
      const ops::Trained tensor{in(unit.master), in(unit.working), in(unit.gradient)};
      entries_.emplace_back(
          view.name, tensor,
          make({view.name.substr(0, view.name.rfind('.')), parameter.is_embedding, tensor.master,
                parameter.decays() ? setup.spec.weight_decay() : 0}));
    }
  }

  void begin_step() override {
    for (const Entry& entry : entries_) entry.rule->begin_step(entry.tensor);
  }

  void update(const ops::UpdateScalars& scalars) override {
    const Step step{scalars.rate.item<double>(), scalars.number.item<std::int64_t>(), scalars};
    const bool skips = scalars.skip.item<float>() != 0;
    for (const Entry& entry : entries_) {
      note_progress();
      if (skips) {
        entry.rule->skip_step(entry.tensor);
        entry.tensor.gradient.zero_();
      } else {
        entry.rule->update(entry.tensor, step);
      }
    }
  }

  models::NamedTensors state() const override {
    models::NamedTensors tensors;
    for (const Entry& entry : entries_) {
      for (const auto& [name, tensor] : entry.rule->state())
        tensors.push_back({entry.name + "." + name, tensor});
    }
    return tensors;
  }

 private:
  struct Entry {
    std::string name;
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
