#pragma once

#include "data/generation/decoding.h"
#include "data/tokenizers/any_tokenizer.h"
#include "worker/engine/layout_chooser.h"
#include "worker/objectives/objective.h"
#include "worker/train/report/history.h"
#include "worker/train/rollouts/rollouts.h"

namespace hone::train {

// Measures a model on a job's validation or test rows. Its arguments must outlive it.
class Evaluator {
 public:
  // The rollouts are null for a job that samples no answers.
  Evaluator(const Task& task, const Engine& engine, const Objective& objective, Rollouts* rollouts,
            const LayoutChooser& layouts, Reporter& reporter);

  // The names begin with `eval_` or `predict_`. Under predict_with_generate, a few answers go into
  // the log, and all of the test rows' into the result.
  Metrics measure(const std::string& key, std::int64_t step) const;

 private:
  Metrics score_answers(data::Examples examples, const std::string& key, std::int64_t step) const;

  const Task& task_;
  Engine engine_;
  const Objective& objective_;
  Rollouts* rollouts_;
  const LayoutChooser& layouts_;
  Reporter& reporter_;
  // Only under predict_with_generate.
  std::optional<data::Decoding> decoding_;
  std::optional<data::AnyTokenizer> tokenizer_;
};

}  // namespace hone::train
