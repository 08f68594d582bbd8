// Keys of Trainer, its example scripts and TRL that JobSpec does not have.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace hone::spec {

struct ForeignKeys {
  // Whether they would change the result. If not, they are accepted with a notice.
  bool refused;
  std::vector<std::string> names;
  // Why they do nothing, or what to do instead.
  std::string reason;
  // Values that ask for what Hone does anyway, beside false, 0 and nothing.
  std::vector<std::string> harmless = {};
};

const std::vector<ForeignKeys>& foreign_keys();

// Hone's names for keys of Axolotl, LLaMA-Factory and others that mean the same.
const std::map<std::string, std::string>& synonyms();
// What Hone has instead of others of theirs.
const std::map<std::string, std::string>& ways_instead();

// For a key that is in neither: "; " and what Hone calls it or has instead, if that is sure, as for
// a typo or a key of Axolotl or LLaMA-Factory. Otherwise nothing.
std::string advice_for_key(const std::string& key);

}  // namespace hone::spec
