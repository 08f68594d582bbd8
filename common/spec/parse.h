#pragma once

#include <string>
#include <vector>

#include "common/base/files.h"
#include "common/base/json.h"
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

// A YAML or JSON file of any program's settings, as an object.
Json read_settings(const std::string& path, ReadText read = read_file);
// As a line of a job file would, with its notice or its refusal.
void set_key(Parsed& parsed, const std::string& key, const Json& value);

// At the separators that stand outside brackets, as those of a regular expression or of JSON. The
// items are trimmed, and none is empty.
std::vector<std::string> split_list(std::string_view text, std::string_view separators);

}  // namespace hone::spec
