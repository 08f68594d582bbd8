#include "worker/model/layers/token_rows.h"

#include "worker/ops/product.h"
#include "worker/ops/transfer.h"

namespace hone::models {

const at::Tensor& TokenRows::sent_tokens() const {
  if (!sent_tokens_.defined())
    sent_tokens_ = ops::send_together({tokens_}, rows_.value.device()).front().to(at::kLong);
  return sent_tokens_;
}

at::Tensor TokenRows::look_up(const ops::KernelPlan& plan, const at::Tensor& found,
                              const at::Tensor& ids, std::int64_t table_rows,
                              std::optional<std::int64_t> padding_index) const {
  if (!places_.defined())
    places_ = ids.new_full({table_rows}, -1)
                  .index_copy_(0, sent_tokens(), at::arange(std::ssize(tokens_), ids.options()));
  const auto padding = std::ranges::find(tokens_, padding_index.value_or(-1));
  const at::Tensor places = places_.index_select(0, ids);
  const at::Tensor own = ops::embedding(
      plan, places.clamp_min(0), rows_,
      padding == tokens_.end() ? std::nullopt : std::optional(padding - tokens_.begin()));
  return at::where(places.ge(0).unsqueeze(1), own, found);
}

void TokenRows::correct_logits_(const ops::KernelPlan& plan, const at::Tensor& logits,
                                const at::Tensor& states, const ops::Projection& head) const {
  const at::Tensor frozen =
      head.rows_of_module(plan, 0, logits.size(1)).index_select(0, sent_tokens());
  logits.index_add_(1, sent_tokens(),
                    ops::product(plan, states, (ops::tracked(rows_) - frozen).t()));
}

}  // namespace hone::models
