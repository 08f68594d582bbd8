#include "worker/objectives/load_balancing.h"

namespace hone::train {

LoadBalancing::LoadBalancing(const Engine& engine, Examples step) : engine_(engine) {
  std::int64_t tokens = 0;
  for (const data::Example& example : step) tokens += example.decoder_size();
  std::int64_t experts = 0;
  arch::for_each_op<arch::Experts>(engine.model.architecture().decoder(),
                                   [&](const arch::Experts& layer) {
                                     routed_ += static_cast<double>(tokens);
                                     experts = layer.count();
                                   });
  load_ = at::zeros(
      {2, experts},
      at::TensorOptions(engine.model.device()).dtype(ops::sum_dtype(engine.model.plan())));
}

void LoadBalancing::count(const Outputs& outputs) { load_ += outputs.router_load().detach(); }

void LoadBalancing::finish_counting() {
  all_picks_ = load_[0].clone();
  engine_.ranks().device.sum(all_picks_)();
}

Tensor LoadBalancing::share_of(const Tensor& router_load) const {
  return (all_picks_ * router_load[1]).sum() *
         (static_cast<double>(load_.size(1)) / routed_ / routed_);
}

}  // namespace hone::train
