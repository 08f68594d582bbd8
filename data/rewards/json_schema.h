#pragma once

#include <functional>

#include "common/base/json.h"

namespace hone::data {

// The test of a value against a JSON Schema of draft 7. Refuses a schema that is malformed, or that
// has a keyword of a later draft. `source` opens the messages.
std::function<bool(const Json&)> compile_schema(const Json& schema, const std::string& source);

}  // namespace hone::data
