#pragma once

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <unistd.h>

#include <fstream>
#include <map>

#include "common/base/files.h"

namespace hone::bench {

// The seconds that this machine's running processes have used so far, by the names of their
// programs.
inline std::map<std::string, double> processor_seconds() {
  // After the name in /proc/PID/stat.
  constexpr std::size_t kUserTicks = 11;
  std::map<std::string, double> seconds;
  for (const fs::path& process : list_folder("/proc")) {
    std::string line;
    if (!absl::ascii_isdigit(process.filename().string().front()) ||
        !std::getline(std::ifstream(process / "stat"), line))
      continue;
    const std::size_t open = line.find('(');
    const std::size_t close = line.rfind(')');
    const std::vector<std::string> fields = absl::StrSplit(line.substr(close + 2), ' ');
    seconds[line.substr(open + 1, close - open - 1)] +=
        (std::stod(fields.at(kUserTicks)) + std::stod(fields.at(kUserTicks + 1))) /
        static_cast<double>(::sysconf(_SC_CLK_TCK));
  }
  return seconds;
}

}  // namespace hone::bench
