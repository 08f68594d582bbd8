#pragma once

#include <string>
#include <vector>

#include "common/base/files.h"
#include "hone/v1/job_spec.pb.h"

namespace hone::spec {

struct Parsed {
  v1::JobSpec spec;
  // About keys that were accepted but do nothing.
  std::vector<std::string> notices;
};

// Gives a file's text in UTF-8.
using ReadText = std::string (*)(const fs::path&);

// Reads an optional YAML or JSON file followed by flags, which win. Refuses with every unknown key
// and unreadable value at once. Whether the values make sense together is for `resolve` to say.
Parsed parse(const std::vector<std::string>& arguments, ReadText read = read_file);

}  // namespace hone::spec
