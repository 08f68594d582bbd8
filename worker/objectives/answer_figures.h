// What DPO and KTO both log of their good and their bad answers.
#pragma once

#include "worker/objectives/objective.h"

namespace hone::train {

// The columns of an answer's figures. The last three are sums over its tokens.
enum AnswerFigure { kReward, kLogProb, kLength, kEntropy, kMeanLogit, kCorrect, kAnswerFigures };

// [answers, kAnswerFigures]
Tensor figures_of_answers(const Outputs::LogProbs& answers, const Tensor& rewards,
                          const Tensor& lengths);

// From such figures. A kind of answer that there is none of has no metrics.
Metrics metrics_of_answers(const Tensor& chosen, const Tensor& rejected);

// [examples, sides]: each sequence's number of labels, on the device.
Tensor answer_lengths(Examples examples, at::Device device);

}  // namespace hone::train
