#pragma once

#include "worker/ops/linear.h"

namespace hone::models {

// An adapter's own rows for some tokens, in place of those of frozen embeddings or of a frozen
// head. The rows must outlive it.
class TokenRows {
 public:
  TokenRows(const ops::Weight& rows, std::vector<std::int32_t> tokens)
      : rows_(rows), tokens_(std::move(tokens)) {}

  // `found` is what the table has for the ids.
  at::Tensor look_up(const ops::KernelPlan& plan, const at::Tensor& found, const at::Tensor& ids,
                     std::int64_t table_rows, std::optional<std::int64_t> padding_index) const;
  // Corrects the head's logits in their place, so that neither pass copies them.
  void correct_logits_(const ops::KernelPlan& plan, const at::Tensor& logits,
                       const at::Tensor& states, const ops::Projection& head) const;

 private:
  const at::Tensor& sent_tokens() const;

  const ops::Weight& rows_;
  std::vector<std::int32_t> tokens_;
  // Put on the device by the first pass that needs them. The second has each token's row, or -1.
  mutable at::Tensor sent_tokens_;
  mutable at::Tensor places_;
};

}  // namespace hone::models
