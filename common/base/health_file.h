#pragma once

#include "common/base/files.h"

namespace hone {

// A sign of life in a program's own folder, for a container's health check. It needs no port and no
// credentials.
class HealthFile {
 public:
  explicit HealthFile(const fs::path& folder);

  // To be called at least every few seconds, by a loop that stops if the program hangs.
  void beat() const;

  // Throws Code::kUnavailable unless a program that is running has beaten within a minute.
  static void check(const fs::path& folder);

 private:
  File file_;
};

}  // namespace hone
