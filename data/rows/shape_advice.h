#pragma once

#include <string>
#include <vector>

#include "common/base/json.h"

namespace hone::data {

// A value of `rename_columns` that would give a row with these fields a shape. It maps only names
// that plainly mean a question, an answer, a conversation or a text, and has placeholders for the
// rest. `names` are the `columns` as Hone reads them.
Json advise_renames(const std::vector<std::string>& columns, const std::vector<std::string>& names,
                    const std::string& text_field);

}  // namespace hone::data
