// OpenAI's methods and hyperparameters as job keys, and back.
#pragma once

#include "server/http/parameters.h"

namespace hone::server::http {

// What `auto` goes by.
struct TuningFacts {
  // Of the training file; 0 if they cannot be counted without reading it.
  std::int64_t rows;
  // The model is an adapter, which the job goes on with.
  bool continues_adapter;
};

// Reads `method` and `hyperparameters` of the body, and sets what `given` leaves unset. A key that
// both have is refused.
void apply_hyperparameters(Parameters& body, const TuningFacts& facts, v1::JobSpec& given);

// What a job's keys come to.
Json hyperparameters_of(const v1::JobSpec& resolved);
// Null for a method that OpenAI lacks.
Json method_object(const v1::JobSpec& resolved);

}  // namespace hone::server::http
