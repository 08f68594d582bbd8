#pragma once

#include "common/spec/data_parts.h"
#include "data/generation/decoding.h"
#include "data/tokenizers/any_tokenizer.h"
#include "worker/engine/layout_chooser.h"
#include "worker/objectives/objective.h"
#include "worker/train/held_out_answers.h"
#include "worker/train/report/history.h"
#include "worker/train/rollouts/rollouts.h"

namespace hone::train {

// Measures a model on a job's validation or test rows. Its arguments must outlive it.
class Evaluator {
 public:
  // The rollouts are null for a job that samples no answers.
  Evaluator(const Task& task, const Engine& engine, const Objective& objective, Rollouts* rollouts,
            const LayoutChooser& layouts, Reporter& reporter);

  // The names begin with the part's prefix. Under predict_with_generate, a few answers go into the
  // log, and all of the test rows' into the result.
  Metrics measure(const spec::DataPart& part, std::int64_t step) const;
  // All sets of validation rows.
  Metrics validate(std::int64_t step) const;
  const HeldOutAnswers& held_out() const { return held_out_; }

 private:
  Metrics score_answers(data::Examples examples, const std::string& key, std::int64_t step) const;

  const Task& task_;
  Engine engine_;
  // In place of the job's own, if that measures too little.
  std::unique_ptr<Objective> measured_;
  const Objective& objective_;
  Rollouts* rollouts_;
  const LayoutChooser& layouts_;
  Reporter& reporter_;
  HeldOutAnswers held_out_{task_, engine_, layouts_, reporter_};
  // Only under predict_with_generate.
  std::optional<data::Decoding> decoding_;
  std::optional<data::AnyTokenizer> tokenizer_;
};

}  // namespace hone::train
