#pragma once

#include <string>
#include <vector>

#include "hone/v1/job_spec.pb.h"

namespace hone::spec {

struct Parsed {
  v1::JobSpec spec;
  // About keys that were accepted but do nothing.
  std::vector<std::string> notices;
};

// Reads an optional YAML or JSON file followed by flags, which win. Refuses with every unknown key
// and unreadable value at once. Whether the values make sense together is for `resolve` to say.
Parsed parse(const std::vector<std::string>& arguments);

}  // namespace hone::spec
