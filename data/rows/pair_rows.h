#pragma once

#include "data/rows/row_form.h"

namespace hone::data {

// Turns a pair of any form into a `prompt`, after the job's `source_prefix`, and a `completion`.
// For an encoder or such a prefix, completions and questions are pairs too. Other rows pass
// through.
Row as_completion(Row row, const v1::JobSpec& spec, bool has_encoder, bool needs_answer);

}  // namespace hone::data
