// Any family as a classifier or a reward model.
#pragma once

#include "arch/families/families.h"

namespace hone::arch {

// The end of the name of each of transformers' classes for that.
inline constexpr const char* kScoringSuffix = "ForSequenceClassification";

// Gives a decoder the head that transformers has for it, if it has one. Encoders describe their
// own.
void offer_score_head(Architecture& model);

// Whether it names a class that gives scores.
bool asks_for_scores(const Json& config);

// Puts the model's score head in place of its head of logits, with the labels of that config.
void give_scores(Architecture& model, const Json& config);

}  // namespace hone::arch
