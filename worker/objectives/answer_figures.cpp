#include "worker/objectives/answer_figures.h"

namespace hone::train {

Tensor figures_of_answers(const Outputs::LogProbs& answers, const Tensor& rewards,
                          const Tensor& lengths) {
  return at::stack({rewards.flatten(), answers.sums, lengths.flatten(), answers.entropy,
                    answers.mean_logit, answers.correct},
                   1);
}

Metrics metrics_of_answers(const Tensor& chosen, const Tensor& rejected) {
  const auto total = [](const Tensor& answers, AnswerFigure figure) {
    return answers.select(1, figure).sum().item<double>();
  };
  const Tensor all = at::cat({chosen, rejected});
  Metrics metrics = {{"entropy", total(all, kEntropy) / total(all, kLength)}};
  for (const auto& [kind, answers] :
       {std::pair<std::string, Tensor>("chosen", chosen), {"rejected", rejected}}) {
    const auto count = static_cast<double>(answers.size(0));
    if (count == 0) continue;
    metrics["rewards/" + kind] = total(answers, kReward) / count;
    metrics["logps/" + kind] = total(answers, kLogProb) / count;
    metrics["logits/" + kind] = total(answers, kMeanLogit) / total(answers, kLength);
  }
  if (chosen.size(0) > 0 && rejected.size(0) > 0)
    metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"];
  return metrics;
}

Tensor answer_lengths(Examples examples, at::Device device) {
  std::vector<float> lengths;
  for (const data::Example& sequence : data::sequences_of(examples))
    lengths.push_back(static_cast<float>(data::count_learnt(sequence.labels)));
  return send_table(lengths, std::ssize(lengths) / std::ssize(examples), device);
}

}  // namespace hone::train
