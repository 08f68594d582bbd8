#pragma once

#include "worker/generate/generator.h"

namespace hone::train {

// Answers them all. Every rank is given all the requests, answers some, and gets all the answers,
// but the chances only of its own.
std::vector<Answer> answer_all(const Engine& engine, const std::vector<Request>& requests,
                               const arch::GenerationLimits& limits);

}  // namespace hone::train
