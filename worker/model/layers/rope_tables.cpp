#include "worker/model/layers/rope_tables.h"

#include "worker/ops/transfer.h"

namespace hone::models {

RopeTables::RopeTables(const arch::Stack& stack) {
  arch::for_each_op<arch::Attention>(stack, [&](const arch::Attention& layer) {
    if (layer.rope) tables_.try_emplace(layer.rope.get());
  });
}

void RopeTables::fill(Batch& batch) const {
  for (auto& [rope, tables] : tables_) batch.angles[rope] = angles_of(*rope, tables, batch);
}

// Each sequence takes the frequencies for its own length, whatever else is in the pass.
ops::Angles RopeTables::angles_of(const arch::Rope& rope, Tables& tables, const Batch& batch) {
  const at::Device device = batch.sequences.query_bounds.device();
  if (!tables.frequencies.defined()) {
    std::vector<float> both = rope.frequencies;
    both.insert(both.end(), rope.long_frequencies.begin(), rope.long_frequencies.end());
    tables.frequencies = at::tensor(both).view({-1, std::ssize(rope.frequencies)}).to(device);
    if (!rope.axes.empty()) tables.axes = at::tensor(rope.axes).to(device);
  }
  Tensor frequencies = tables.frequencies[0];
  if (const auto& lengths =
          batch.cached ? batch.cached->whole_lengths : batch.sequences.key_lengths;
      rope.is_long(std::ranges::max(lengths))) {
    std::vector<std::int32_t> rows;
    for (std::size_t index = 0; index < lengths.size(); ++index)
      rows.insert(rows.end(), batch.sequences.query_lengths[index],
                  rope.is_long(lengths[index]) ? 1 : 0);
    frequencies = tables.frequencies.index_select(0, ops::send_together({rows}, device).front());
  }
  const Tensor positions = tables.axes.defined() && batch.axis_positions.defined()
                               ? batch.axis_positions.t().index_select(1, tables.axes)
                               : batch.positions.unsqueeze(1);
  const Tensor angles = (positions.to(at::kFloat) * frequencies).contiguous();
  return {angles.cos() * rope.amplitude, angles.sin() * rope.amplitude};
}

}  // namespace hone::models
