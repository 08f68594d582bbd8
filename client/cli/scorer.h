#pragma once

#include <future>
#include <thread>

#include "client/client.h"

namespace hone::cli {

// Runs a reward command for a job, on a thread of its own, for as long as it lives. The command
// must be the one that this program's user gave, and never one that a server tells of.
class Scorer {
 public:
  // Returns once the server knows of it, or it has failed.
  Scorer(const client::Endpoint& endpoint, const v1::Job& job, const std::string& command,
         const std::stop_token& stop);

  // Throws what it has failed with, if it has.
  void check();

 private:
  std::future<void> end_;
  std::jthread thread_;
};

}  // namespace hone::cli
