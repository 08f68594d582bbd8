#include "worker/agent/idle_trainer.h"

#include "common/base/log.h"

namespace hone::agent {
namespace {

std::vector<std::string> arguments_for(const std::string& command) {
  std::vector<std::string> arguments = log_flags();
  arguments.push_back(command);
  return arguments;
}

}  // namespace

ChildProcess::ChildProcess(const fs::path& program, const std::string& command,
                           std::pair<Descriptor, Descriptor> ends)
    : process(program, arguments_for(command), std::move(ends.second)),
      channel(std::move(ends.first)) {}

std::unique_ptr<ChildProcess> IdleTrainer::take() {
  const std::lock_guard lock(mutex_);
  if (trainer_ && trainer_->process.running()) return std::move(trainer_);
  return std::make_unique<ChildProcess>(program_, "run");
}

void IdleTrainer::keep(std::unique_ptr<ChildProcess> trainer) {
  const std::lock_guard lock(mutex_);
  if (idle_seconds_ > 0) trainer_ = std::move(trainer);
  idle_ = {};
}

void IdleTrainer::dismiss_if_idle() {
  const std::lock_guard lock(mutex_);
  if (idle_.seconds() > idle_seconds_) trainer_.reset();
}

}  // namespace hone::agent
