#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/spec/data_parts.h"

namespace hone::hub {

using Splits = std::map<std::string, std::vector<std::string>>;

// Sorts the `files` of a data set into splits as the `datasets` library does: by the configs at the
// head of its `card`, or else by their names. The source's own `data_dir` and `data_files` come
// first.
Splits find_splits(const std::vector<std::string>& files, const std::string& card,
                   const spec::Source& source);

}  // namespace hone::hub
