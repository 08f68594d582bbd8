#include "arch/dropouts.h"

namespace hone::arch {
namespace {

std::vector<Dropout*> dropouts_in(Architecture& model) {
  std::vector<Dropout*> all;
  const auto add_own = [&](auto& part) {
    if constexpr (requires { part.dropout; }) all.push_back(&part.dropout);
  };
  for (Stack& stack : model.stacks) {
    std::visit(add_own, stack.input);
    for (Block& block : stack.blocks) {
      for (Sublayer& sublayer : block.sublayers) {
        add_own(sublayer);
        std::visit(add_own, sublayer.op);
      }
    }
    all.push_back(&stack.final_dropout);
  }
  if (model.gives_scores)
    all.insert(all.end(), {&model.score_head->input_dropout, &model.score_head->dropout});
  return all;
}

}  // namespace

bool has_dropout(Architecture model) {
  return std::ranges::any_of(dropouts_in(model),
                             [](const Dropout* dropout) { return dropout->probability > 0; });
}

Architecture without_dropout(Architecture model) {
  for (Dropout* dropout : dropouts_in(model)) dropout->probability = 0;
  return model;
}

}  // namespace hone::arch
