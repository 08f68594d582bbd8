#include "worker/objectives/objective.h"

#include "common/spec/methods.h"

namespace hone::train {

double count_labels(Examples examples) {
  std::int64_t labels = 0;
  for (const data::Example& example : examples) labels += data::count_learnt(example.labels);
  return static_cast<double>(labels);
}

std::unique_ptr<Objective> make_objective(const v1::JobSpec& spec, Reference& reference,
                                          const Engine* teacher, std::int64_t max_length) {
  switch (spec::method_of(spec)) {
    case spec::Method::kDpo:
      return make_dpo(spec, reference);
    case spec::Method::kKto:
      return make_kto(spec, reference, max_length);
    case spec::Method::kReward:
      return make_reward(spec, reference.engine());
    case spec::Method::kClassify:
      return make_classify(spec, reference.engine());
    case spec::Method::kGrpo:
      return make_grpo(spec, reference.engine());
    case spec::Method::kDistill:
      return make_distill(spec, *teacher);
    case spec::Method::kSft:
      break;
  }
  return make_cross_entropy(spec);
}

}  // namespace hone::train
