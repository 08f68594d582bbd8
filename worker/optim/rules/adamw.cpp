// AdamW, on whole buffers and without waiting for the device.
#include "worker/optim/optimizer.h"

namespace hone::optim {
namespace {

class AdamW final : public Optimizer {
 public:
  explicit AdamW(const Setup& setup)
      : parameters_(setup.parameters), settings_(setup.adam(setup.spec.weight_decay())) {
    for (const models::Unit& unit : parameters_.units()) {
      means_.push_back(at::zeros_like(unit.master));
      mean_squares_.push_back(at::zeros_like(unit.master));
    }
  }

  void update(const ops::UpdateScalars& scalars) override {
    ops::AdamWSettings without_decay = settings_;
    without_decay.weight_decay = 0;
    for (std::size_t index = 0; index < means_.size(); ++index) {
      const models::Unit& unit = parameters_.units()[index];
      update_range(index, 0, unit.decayed, settings_, scalars);
      update_range(index, unit.decayed, unit.master.numel(), without_decay, scalars);
    }
  }

  models::NamedTensors state() const override {
    models::NamedTensors tensors;
    for (const models::View& view : parameters_.trained_views()) {
      tensors.push_back({view.name + ".exp_avg", view.in(means_[view.parameter->unit])});
      tensors.push_back({view.name + ".exp_avg_sq", view.in(mean_squares_[view.parameter->unit])});
    }
    return tensors;
  }

 private:
  void update_range(std::size_t index, std::int64_t begin, std::int64_t end,
                    const ops::AdamWSettings& settings, const ops::UpdateScalars& scalars) const {
    if (begin == end) return;
    const models::Unit& unit = parameters_.units()[index];
    const auto range = [&](const at::Tensor& buffer) { return buffer.slice(0, begin, end); };
    ops::adamw_({range(unit.master), range(unit.working), range(unit.gradient)},
                range(means_[index]), range(mean_squares_[index]), settings, scalars);
  }

  const models::Parameters& parameters_;
  ops::AdamWSettings settings_;
  ops::Tensors means_;
  ops::Tensors mean_squares_;
};

}  // namespace

std::unique_ptr<Optimizer> make_adamw(const Setup& setup) { return std::make_unique<AdamW>(setup); }

}  // namespace hone::optim
