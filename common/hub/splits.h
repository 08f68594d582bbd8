#pragma once

#include <map>
#include <string>
#include <vector>

namespace hone::hub {

using Splits = std::map<std::string, std::vector<std::string>>;

// Sorts the `files` of a data set into splits as the `datasets` library does: by the configs at the
// head of its `card`, or else by their names. An empty `config` is the default one.
Splits find_splits(const std::vector<std::string>& files, const std::string& card,
                   const std::string& config);

}  // namespace hone::hub
