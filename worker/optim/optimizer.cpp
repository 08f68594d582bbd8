#include "worker/optim/optimizer.h"

namespace hone::optim {

Step Step::at(double relative_rate) const {
  Step own = *this;
  if (relative_rate != 1) own.on_device.rate = on_device.rate * relative_rate;
  own.rate *= relative_rate;
  return own;
}

std::unique_ptr<Optimizer> make_optimizer(const Setup& setup) {
  static const std::map<std::string, std::unique_ptr<Optimizer> (*)(const Setup&)> kMakers = {
#define OPTIMIZER(id, ...) {#id, make_##id},
#include "common/spec/optimizer_list.inc"
#undef OPTIMIZER
  };
  return kMakers.at(setup.choice.kind().id)(setup);
}

}  // namespace hone::optim
