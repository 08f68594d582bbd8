// The shapes that a row can have.
#pragma once

#include <string>
#include <vector>

#include "common/spec/methods.h"

namespace hone::data {

struct Shape {
  enum class Kind {
    kTokenIds,
    kMessages,
    kShareGpt,
    kCompletion,
    kAlpaca,
    kQuestion,
    kText,
    kPair,
    kTranslation,
    // A chosen and a rejected answer.
    kPreference,
    // One answer, and whether it is good.
    kVerdict,
    // A text and its class.
    kLabelled
  };

  Kind kind;
  std::string name;
  // What is asked comes first, and any answer last.
  std::vector<std::string> required;
  std::vector<std::string> optional;
};

// What is made of a row.
enum class Reading {
  // An example of the job's method.
  kExample,
  // What it asks, without any answer that it has.
  kPrompt,
  // What a classifier or a reward model is to score, without any label that it has.
  kToScore
};

// The first that a row fits is its shape.
std::vector<Shape> shapes_for(const v1::JobSpec& spec, Reading reading = Reading::kExample);

// The names that a language may have in a row: `en_XX` is also `en`.
std::vector<std::string> names_of_language(const std::string& language);

}  // namespace hone::data
