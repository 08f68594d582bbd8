#include "worker/model/model.h"

namespace hone::models {

Model::Model(arch::Architecture architecture) : architecture_(std::move(architecture)) {
  if (architecture_.vision) images_.emplace(architecture_, modules_);
  if (const arch::Stack* stack = architecture_.find(arch::Role::kEncoder))
    encoder_.emplace(architecture_, *stack, modules_);
}

Model::Output Model::forward(const Batch& batch, BlockHooks& hooks,
                             const arch::Layout& layout) const {
  BlockRunner runner(plan(), layout, hooks);
  Slots slots;
  // Every block reads it, so none may take the room after its rows for wide_lora.
  slots[{Slot::Kind::kEncoded}] =
      batch.source ? encoder_->forward(*batch.source, {}, slots, runner).contiguous() : Tensor();
  const ImageStates images =
      batch.images.empty() ? ImageStates()
                           : images_->read(batch, parameters_.trains(arch::Role::kTower), runner);
  const Tensor states =
      decoder_.forward(batch, images, slots, runner).index_select(0, batch.output_rows);
  const double scale = architecture_.head.input_scale;
  return {scale == 1 ? states : states * scale, slots[{Slot::Kind::kRouterLoad}]};
}

Tensor Model::logits(const Tensor& states, const Tensor& token_keys) const {
  const Tensor raw = head().forward(states, {.token_keys = token_keys, .plan = plan()});
  const double cap = architecture_.head.soft_cap;
  return cap > 0 ? (raw.to(at::kFloat) / cap).tanh() * cap : raw;
}

Tensor Model::scores(const Tensor& pooled, const Tensor& sequence_keys) const {
  const arch::ScoreHead& described = *architecture_.score_head;
  const Scope scope{modules_};
  const Batch batch{.token_keys = sequence_keys, .plan = plan()};
  const auto dropped = [&](const Tensor& x, const arch::Dropout& dropout) {
    return ops::dropout(plan(), x, scope.dropout(dropout), sequence_keys);
  };
  Tensor states = dropped(pooled, described.input_dropout);
  if (described.dense)
    states = activate(scope.linear(*described.dense).forward(states, batch), described.activation);
  if (described.norm) states = scope.norm(*described.norm).forward(states, batch);
  return head().forward(dropped(states, described.dropout), batch).to(at::kFloat);
}

}  // namespace hone::models
