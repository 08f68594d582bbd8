// The head of a classifier or a reward model. worker/model/model.cpp runs it.
#pragma once

#include <array>

#include "arch/layers/module.h"
#include "common/base/json.h"

namespace hone::arch {

// From one pooled state of a sequence to a score for each label:
// output(dropout(norm(activation(dense(input_dropout(state)))))). Paths are from the model's root.
struct ScoreHead {
  // The last token is the last that is not `pad_token`.
  enum class Pooling { kFirst, kLast, kMean };
  enum class Problem { kRegression, kSingleLabel, kMultiLabel };

  // transformers' class for the model with this head.
  std::string class_name;
  Pooling pooling = Pooling::kLast;
  Dropout input_dropout;
  std::optional<Linear> dense;
  Activation activation = Activation::kTanh;
  std::optional<Norm> norm;
  Dropout dropout;
  std::string output_path = "score";
  bool has_bias = false;
  // The names under which PEFT saves all of it.
  std::vector<std::string> saved_as = {"score"};

  // The rest come from the config of a model that gives scores.
  std::vector<std::string> labels = {"LABEL_0", "LABEL_1"};
  Problem problem = Problem::kSingleLabel;
  std::optional<std::int32_t> pad_token;
  // Of the weights of a new head.
  double deviation = 0.02;
  // Whether the labels are those of a head that has been trained.
  bool is_in_files = false;
  // The files have a head, but for other labels than these.
  bool replaces_stored = false;

  // False if they are only transformers' placeholders.
  bool names_its_labels() const;
  // Whether its outputs can stand for those labels, in their order.
  bool suits(const std::vector<std::string>& others) const;

  // What a config.json says of those.
  Json settings() const;
};

// By Problem, as `problem_type` has them.
inline constexpr std::array kProblemTypes = {"regression", "single_label_classification",
                                             "multi_label_classification"};

}  // namespace hone::arch
