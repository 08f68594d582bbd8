#pragma once

#include "data/generation/decoding.h"
#include "worker/generate/request.h"
#include "worker/objectives/objective.h"
#include "worker/train/rollouts/rewards.h"

namespace hone::train {

// Answers that the model has written, as examples to learn from. It can be moved, but not copied.
struct Written {
  Written() = default;
  Written(Written&&) = default;
  Written& operator=(Written&&) = default;

  std::vector<data::TokenizedRow> rows;
  // Views of those. A prompt's answers follow each other.
  std::vector<data::Example> examples;
  // Of their lengths and rewards.
  Metrics metrics;
  std::vector<v1::Event::Sample> samples;
  // False if they have rewards, and those of no group differ.
  bool has_signal = true;
};

// Has the model answer prompts, with the weights that it has now, and finds all that the job's loss
// must know of the answers. Its arguments must outlive it.
class Rollouts {
 public:
  Rollouts(const Task& task, const LoadedModel& model, const Device& device,
           const LayoutChooser& layouts, Reporter& reporter);

  // For the rows under that key, after so many steps. An example that has an answer is cut before
  // it. Held-out rows always get the same random numbers. All ranks call it together, and it may
  // throw LacksScorer.
  Written write(const std::string& key, Examples prompts, std::int64_t step);

 private:
  std::int64_t answers_per_prompt(const std::string& key) const;
  v1::Event::Sample sample_of(Ids prompt, const Answer& answer) const;
  void add_values(Written& written, const std::vector<double>& advantages, bool outlives_weights,
                  std::int64_t step) const;

  const v1::JobSpec& spec_;
  const Engine& engine_;
  const LayoutChooser& layouts_;
  data::Decoding decoding_;
  data::AnyTokenizer tokenizer_;
  // Each is null unless the job needs it.
  std::unique_ptr<FrozenModel> reference_;
  std::unique_ptr<FrozenModel> reward_model_;
  Rewards rewards_;
};

}  // namespace hone::train
