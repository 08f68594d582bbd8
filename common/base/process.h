#pragma once

#include <sys/types.h>

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/base/files.h"

namespace hone {

// A child process that only its parent ends. It has a process group of its own, so Ctrl-C does not
// reach it, and it ignores SIGTERM, which a service manager sends to all processes when the parent
// still needs it for a save. It is killed when this object goes, and also when the thread that made
// it ends, however that happens. It gets none of the HONE_ variables, which are its parent's flags
// and secrets. `signal` may be called from any thread.
class Process {
 public:
  // The descriptor under which a child finds `passed`.
  static constexpr int kPassedDescriptor = 3;

  Process(const fs::path& program, std::vector<std::string> arguments,
          Descriptor passed = Descriptor());
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t id() const { return pid_; }
  void signal(int number);
  bool running();
  // Waits for the end, and says what it was: "exited with status 1".
  std::string wait();

 private:
  std::mutex mutex_;
  pid_t pid_ = -1;
  std::optional<int> status_;
};

}  // namespace hone
