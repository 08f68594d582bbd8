#pragma once

#include <map>
#include <string>

namespace hone::data {

// Chat templates for base models, by name. For a system message, questions and answers, each writes
// what its family was trained on.
const std::map<std::string, std::string>& built_in_templates();

}  // namespace hone::data
