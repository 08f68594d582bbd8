#pragma once

#include <memory>
#include <mutex>

#include "common/base/channel.h"
#include "common/base/process.h"
#include "common/base/stopwatch.h"

namespace hone::agent {

// A process that serves tasks, and the way to it.
struct ChildProcess {
  ChildProcess(const fs::path& program, const std::string& command,
               std::pair<Descriptor, Descriptor> ends = Channel::make_pair());

  Process process;
  Channel channel;
};

// The trainer of one device between two jobs. It has LibTorch loaded, its device ready and the last
// job's frozen weights on it. Safe to share between threads.
class IdleTrainer {
 public:
  IdleTrainer(fs::path program, double idle_seconds)
      : program_(std::move(program)), idle_seconds_(idle_seconds) {}

  // The one that waits, or else a new one, which lives no longer than this thread.
  std::unique_ptr<ChildProcess> take();
  // Only for a trainer whose job succeeded.
  void keep(std::unique_ptr<ChildProcess> trainer);
  void dismiss_if_idle();

 private:
  fs::path program_;
  double idle_seconds_;
  std::mutex mutex_;
  std::unique_ptr<ChildProcess> trainer_;
  Stopwatch idle_;
};

}  // namespace hone::agent
