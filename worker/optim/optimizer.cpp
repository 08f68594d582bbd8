#include "worker/optim/optimizer.h"

namespace hone::optim {

std::unique_ptr<Optimizer> make_optimizer(const Setup& setup) {
  static const std::map<std::string, std::unique_ptr<Optimizer> (*)(const Setup&)> kMakers = {
#define OPTIMIZER(id, ...) {#id, make_##id},
#include "common/spec/optimizer_list.inc"
#undef OPTIMIZER
  };
  return kMakers.at(setup.choice.kind().id)(setup);
}

}  // namespace hone::optim
