// What the model itself answers at the turns of held-out rows, without sampling.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/tokenizers/any_tokenizer.h"
#include "worker/engine/layout_chooser.h"
#include "worker/generate/request.h"
#include "worker/objectives/objective.h"

namespace hone::train {

// All ranks call it together. Its arguments must outlive it.
class HeldOutAnswers {
 public:
  HeldOutAnswers(const Task& task, const Engine& engine, const LayoutChooser& layouts,
                 Reporter& reporter)
      : task_(task), engine_(engine), layouts_(layouts), reporter_(reporter) {}

  // Of the turns that call tools: the share whose answer makes the same calls, and the share whose
  // answer names the same tools. Each turn follows its row's own earlier ones. Empty without any.
  Metrics score_calls(Examples unpacked) const;

  // To the job's `num_held_out_answers` first validation prompts; none if it cannot have any.
  v1::Event::Comparison answer_first_prompts() const;

 private:
  const data::AnyTokenizer& tokenizer() const;
  std::string excerpt(Ids ids, data::AnyTokenizer::Side side) const;
  // An answer may be somewhat longer than the turn's own, but has at most `most_tokens`. A turn
  // that the device has no room to answer gets none.
  std::vector<std::optional<Answer>> answer(const std::vector<data::Turn>& turns,
                                            std::int64_t most_tokens) const;

  const Task& task_;
  Engine engine_;
  const LayoutChooser& layouts_;
  Reporter& reporter_;
  // Most jobs never need it.
  mutable std::optional<data::AnyTokenizer> tokenizer_;
};

}  // namespace hone::train
