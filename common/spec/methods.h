// What a job learns from its rows, and the keys that go with each such method.
#pragma once

#include <string>
#include <vector>

#include "common/base/error.h"
#include "hone/v1/job_spec.pb.h"

namespace hone::spec {

enum class Method { kSft, kDpo, kKto, kReward, kClassify, kGrpo, kDistill };

// The shares of `resolve` that concern these. The second follows that of the data.
void resolve_method(v1::JobSpec& spec, Problems& problems, std::vector<std::string>& notices);
void resolve_best_metric(v1::JobSpec& spec, Problems& problems);

// The rest are for a job that has been resolved.
Method method_of(const v1::JobSpec& spec);
// Whether an example has a chosen and a rejected side.
bool takes_pairs(const v1::JobSpec& spec);
// Whether the model gives scores for a whole sequence, and not logits for its tokens.
bool learns_scores(const v1::JobSpec& spec);
// Whether any step learns from answers that the model writes; and whether all do, so that the rows
// need only prompts.
bool samples_answers(const v1::JobSpec& spec);
bool reads_prompts(const v1::JobSpec& spec);
// Whether a job of any kind with these keys writes text.
bool generates(const v1::JobSpec& spec);
bool applies_dropout(const v1::JobSpec& spec);
// For a job without max_length, unless the model's context is shorter.
std::int64_t usual_max_length(const v1::JobSpec& spec);
// Those beside the loss that can choose the best evaluation.
const std::vector<std::string>& main_metrics(const v1::JobSpec& spec);
// The one that does choose it.
struct BestMetric {
  // Of the DataPart that it is measured on.
  std::string key;
  // Such as `bleu`, and `eval_news_bleu`.
  std::string kind;
  std::string name;
};
BestMetric best_metric(const v1::JobSpec& spec);
// Each `loss_type` with its weight.
std::vector<std::pair<std::string, double>> loss_terms(const v1::JobSpec& spec);

}  // namespace hone::spec
