#include "common/task.h"

#include "common/channel.h"
#include "common/process.h"

namespace hone {
namespace {

using internal::TaskUpdate;

class ChannelReporter final : public Reporter {
 public:
  ChannelReporter(Channel& channel, std::string log_level)
      : channel_(channel), log_level_(std::move(log_level)) {}

  void event(const v1::Event& event) override {
    if (event.has_message() && !wanted(event.message().level())) return;
    TaskUpdate update;
    *update.mutable_event() = event;
    send(update);
  }

  void step_finished(std::int64_t step) override {
    TaskUpdate update;
    update.set_step(step);
    send(update);
  }

  void checkpoint(const fs::path& folder, std::int64_t step, std::int64_t best_step) override {
    TaskUpdate update;
    update.mutable_checkpoint()->set_folder(folder);
    update.mutable_checkpoint()->set_step(step);
    update.mutable_checkpoint()->set_best_step(best_step);
    send(update);
    internal::Proceed proceed;
    if (!channel_.receive(proceed)) fail(Code::kCancelled, "the worker has gone");
  }

 private:
  bool wanted(v1::Event::Message::Level level) const {
    if (log_level_ == "error" || log_level_ == "critical") return false;
    return log_level_ != "warning" || level == v1::Event::Message::WARNING;
  }

  void send(const TaskUpdate& update) {
    if (!channel_.send(update)) fail(Code::kCancelled, "the worker has gone");
  }

  Channel& channel_;
  std::string log_level_;
};

}  // namespace

std::optional<fs::path> find_input(const Task& task, const std::string& key) {
  const auto found = task.inputs().find(key);
  if (found == task.inputs().end()) return std::nullopt;
  return found->second;
}

void serve_task(const std::function<v1::Summary(const Task&, Reporter&)>& work) {
  Channel channel{Descriptor(Process::kPassedDescriptor)};
  Task task;
  if (!channel.receive(task)) refuse("this command is only for hone-worker to start");

  TaskUpdate last;
  try {
    ChannelReporter reporter(channel, task.job().spec().log_level());
    *last.mutable_done() = work(task, reporter);
  } catch (const std::exception& exception) {
    const Error error = to_error(exception);
    last.mutable_failure()->set_code(static_cast<int>(error.code()));
    last.mutable_failure()->set_message(error.what());
  }
  channel.send(last);
}

}  // namespace hone
