#include "worker/model/layers/cache.h"

namespace hone::models {

void CachedPass::Pages::store(Cache::Entry& entry, const Cache::Entry& added) const {
  for (const auto& [held, values] :
       {std::tie(entry.keys, added.keys), std::tie(entry.values, added.values)}) {
    if (const std::int64_t had = held.defined() ? held.size(0) : 0; had < capacity) {
      const Tensor larger = values.new_empty({capacity, values.size(1), values.size(2)});
      if (had > 0) larger.narrow(0, 0, had).copy_(held);
      held = larger;
    }
    if (copied.defined()) held.index_copy_(0, copies, held.index_select(0, copied));
    held.index_copy_(0, rows, values);
  }
}

ops::RecurrentState& CachedPass::state_of(const Layer& layer) const {
  ops::RecurrentState& state = cache.states[&layer];
  for (Tensor* rows : {&state.inputs, &state.memory}) {
    if (!rows->defined()) continue;
    *rows = parents.defined() ? rows->index_select(0, parents)
                              : rows->narrow(0, 0, std::ssize(whole_lengths));
    if (fresh.defined()) rows->index_fill_(0, fresh, 0);
  }
  return state;
}

}  // namespace hone::models
