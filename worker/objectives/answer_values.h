// The values of an answer that GRPO learns from.
#pragma once

namespace hone::train {

// These come first. With a KL term, the reference's log probability of each labelled token follows.
// If the answer is learnt from after the model has changed, those of the model that wrote it come
// last.
enum AnswerValue {
  kAdvantage,
  // Of all the answers that were written with it, in labelled tokens.
  kMeanLength,
  kAnswerValues
};

}  // namespace hone::train
