#pragma once

#include "data/examples/row_tokenizer.h"
#include "data/prepare/report.h"
#include "data/rewards/graders.h"
#include "worker/engine/frozen_model.h"
#include "worker/engine/layout_chooser.h"
#include "worker/train/rollouts/advantages.h"

namespace hone::train {

// Gathers a job's rewards from its graders, its reward model and its scorer. Its arguments must
// outlive it.
class Rewards {
 public:
  struct Answer {
    // Of its row.
    std::int32_t place;
    Ids tokens;
    std::string text;
  };

  // The model is null unless the job has one.
  Rewards(const Task& task, const FrozenModel* model, const parallel::Ranks& ranks,
          const LayoutChooser& layouts, Reporter& reporter);

  // For answers to the rows under that key, after so many steps. All ranks call it together, and
  // all throw LacksScorer if that has gone.
  std::vector<RewardColumn> of(const std::string& key, std::span<const Answer> answers,
                               std::int64_t step);

 private:
  // What the preparation knows of one part's rows.
  class Rows {
   public:
    Rows(const fs::path& prepared, const std::string& key);
    data::RewardRow at(std::int32_t place) const;
    std::string describe(std::int32_t place) const;

   private:
    nlohmann::json texts_;
    data::DataReport::Part part_;
  };

  std::vector<double> ask_model(const Rows& rows, std::span<const Answer> answers,
                                std::int64_t step) const;
  // On the first rank. Nothing if the scorer has gone.
  std::optional<v1::Scores> ask_scorer(const Rows& rows, std::span<const Answer> answers,
                                       std::int64_t step) const;

  const Task& task_;
  const FrozenModel* model_;
  const parallel::Ranks& ranks_;
  const LayoutChooser& layouts_;
  Reporter& reporter_;
  std::vector<data::Grader> graders_;
  // The reward model's.
  std::optional<data::RowTokenizer> tokenizer_;
  std::map<std::string, Rows> rows_;
};

}  // namespace hone::train
