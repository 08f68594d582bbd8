// AdamW, on whole buffers and without waiting for the device.

#include "worker/optim/optimizer.h"

namespace hone::optim {
namespace {

class AdamW final : public Optimizer {
 public:
  explicit AdamW(const Setup& setup)
      : parameters_(setup.parameters),
        plan_(setup.plan),
        settings_(setup.adam(setup.spec.weight_decay())) {
    for (const models::Unit& unit : parameters_.units()) {
      means_.push_back(at::zeros_like(unit.own.master));
      mean_squares_.push_back(at::zeros_like(unit.own.master));
    }
  }

  void update(std::size_t index, const Step& step) override {
    const models::Unit& unit = parameters_.units()[index];
    for (std::int64_t begin = 0; const models::Unit::Run& run : unit.runs) {
      const auto end = std::clamp<std::int64_t>(run.end - unit.first, 0, unit.own.master.numel());
      ops::AdamWSettings settings = settings_;
      if (!run.decays) settings.weight_decay = 0;
      update_range(index, std::exchange(begin, end), end, settings, step.at(run.relative_rate));
    }
  }

  models::TensorShards state() const override {
    models::TensorShards shards;
    for (const models::View& view : parameters_.trained_views()) {
      for (const auto& [ending, buffers] :
           {std::pair(".exp_avg", &means_), std::pair(".exp_avg_sq", &mean_squares_)})
        shards.emplace_back(parameters_.shard_of(view, buffers->at(view.parameter->unit))).name +=
            ending;
    }
    return shards;
  }

 private:
  void update_range(std::size_t index, std::int64_t begin, std::int64_t end,
                    const ops::AdamWSettings& settings, const Step& step) const {
    if (begin == end) return;
    const models::Unit& unit = parameters_.units()[index];
    ops::adamw_(plan_, unit.own.slice(begin, end), means_[index].slice(0, begin, end),
                mean_squares_[index].slice(0, begin, end), settings, step.on_device);
  }

  const models::Parameters& parameters_;
  ops::KernelPlan plan_;
  ops::AdamWSettings settings_;
  ops::Tensors means_;
  ops::Tensors mean_squares_;
};

}  // namespace

std::unique_ptr<Optimizer> make_adamw(const Setup& setup) { return std::make_unique<AdamW>(setup); }

}  // namespace hone::optim
