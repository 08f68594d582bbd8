#include "worker/model/layers/layer.h"

namespace hone::models {

Block::Block(const arch::Block& described, const Scope& scope, const Scope& of_stack,
             arch::Role role, std::size_t unit)
    : output_scale_(scope.tensor(described.output_scale)), role_(role), unit_(unit) {
  if (described.downsampling) downsampling_ = make_layer(*described.downsampling, of_stack);
  for (const arch::Sublayer& sublayer : described.sublayers) {
    sublayers_.push_back(
        {std::visit([&](const auto& op) { return make_layer(op, scope); }, sublayer.op),
         scope.norm(sublayer.before), scope.norm(sublayer.after), scope.norm(sublayer.after_sum),
         scope.dropout(sublayer.dropout), sublayer.scale, scope.tensor(sublayer.gain)});
  }
}

Hidden Block::forward(Hidden hidden, Slots& slots, const Batch& batch) const {
  if (downsampling_) hidden = {downsampling_->forward(hidden.sum(), slots, batch), {}};
  for (const Sublayer& sublayer : sublayers_) {
    ops::Normed input;
    if (sublayer.before) {
      input = sublayer.before->forward(hidden, batch);
    } else {
      input.out = input.sum = hidden.sum();
    }
    hidden = {{}, input.sum};
    hidden.branch = sublayer.layer->forward(input.out, slots, batch);
    if (sublayer.after) hidden.branch = sublayer.after->forward(hidden.branch, batch);
    hidden.branch = ops::dropout(batch.plan, hidden.branch, sublayer.dropout, batch.token_keys);
    if (sublayer.gain) hidden.branch = hidden.branch * ops::tracked(*sublayer.gain);
    if (sublayer.scale != 1) hidden.branch = hidden.branch * sublayer.scale;
    if (sublayer.after_sum) hidden = {sublayer.after_sum->forward(hidden, batch).out, {}};
  }
  return output_scale_ ? Hidden{hidden.sum() * output_scale_->value, {}} : hidden;
}

SlotUse Block::slot_use(const Batch& batch) const {
  SlotUse use;
  for (const Sublayer& sublayer : sublayers_) sublayer.layer->declare_slots(batch, use);
  return use;
}

std::vector<Block> make_blocks(const arch::Architecture& model, const arch::Stack& stack,
                               const Modules& modules) {
  ops::RelativeBias bias;
  if (stack.relative_bias)
    bias = {Scope{modules, stack.path}.embedding(stack.relative_bias->table).table,
            stack.relative_bias->farthest};
  const std::vector<std::size_t> units = arch::units_of(model, stack).blocks;
  std::vector<Block> blocks;
  blocks.reserve(stack.blocks.size());
  for (std::size_t index = 0; index < stack.blocks.size(); ++index)
    blocks.emplace_back(stack.blocks[index], Scope{modules, stack.block_path(index), bias},
                        Scope{modules, stack.path}, stack.role, units[index]);
  return blocks;
}

}  // namespace hone::models
