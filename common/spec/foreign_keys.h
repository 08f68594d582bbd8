// Keys of Trainer, its example scripts and TRL that JobSpec does not have.
#pragma once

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

}  // namespace hone::spec
