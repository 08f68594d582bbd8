#include "common/tasks/task.h"

#include <fcntl.h>

#include <condition_variable>
#include <thread>

#include "common/base/channel.h"
#include "common/base/process.h"
#include "common/base/progress.h"
#include "common/base/stop.h"
#include "common/spec/resolve.h"

namespace hone {
namespace {

using namespace std::chrono_literals;
using internal::TaskUpdate;

class ChannelReporter final : public Reporter {
 public:
  explicit ChannelReporter(Channel& channel)
      : channel_(channel),
        listener_([this](const std::stop_token& stop) { listen(stop); }),
        health_file_([this](const std::stop_token& stop) { show_progress(stop); }) {}

  // Nothing once the worker has gone.
  std::optional<Task> next_task() {
    std::unique_lock lock(mutex_);
    answered_.wait(lock, [&] { return task_ || worker_has_gone_; });
    if (task_) {
      const v1::JobSpec& spec = task_->job().spec();
      rank_ = task_->rank();
      log_level_ = rank_ == 0 ? spec.log_level() : spec.log_level_replica();
      if (rank_ > 0 && log_level_ == "passive") log_level_ = "warning";
    }
    return std::exchange(task_, std::nullopt);
  }

  void event(const v1::Event& event) override {
    // Every rank has the same figures.
    if (event.has_message() ? !wanted(event.message().level()) : rank_ > 0) return;
    TaskUpdate update;
    *update.mutable_event() = event;
    if (rank_ > 0)
      update.mutable_event()->mutable_message()->mutable_text()->insert(
          0, fmt::format("rank {}: ", rank_));
    send(update);
  }

  void step_finished(std::int64_t step) override {
    TaskUpdate update;
    update.set_step(step);
    send(update);
  }

  void checkpoint(const fs::path& folder, const v1::Checkpoint& checkpoint) override {
    TaskUpdate update;
    update.mutable_checkpoint()->set_folder(folder);
    *update.mutable_checkpoint()->mutable_checkpoint() = checkpoint;
    hand_over(update);
  }

  std::optional<v1::Scores> request_scores(const v1::Rollouts& rollouts) override {
    TaskUpdate update;
    *update.mutable_rollouts() = rollouts;
    send(update);
    std::unique_lock lock(mutex_);
    // The scorer has a time limit of its own.
    while (!answered_.wait_for(lock, 100ms, [&] { return scores_ || worker_has_gone_; }))
      note_progress();
    if (!scores_) fail_without_worker();
    std::optional<v1::Scores> scores = std::exchange(scores_, std::nullopt);
    return scores->columns().empty() ? std::nullopt : scores;
  }

  internal::ChatOrders take_chats(bool may_wait) override {
    std::unique_lock lock(mutex_);
    if (may_wait) answered_.wait_for(lock, 100ms, [&] { return chats_.ByteSizeLong() > 0; });
    if (worker_has_gone_) fail_without_worker();
    note_progress();
    return std::exchange(chats_, {});
  }

  void answer_chats(const internal::ChatPieces& pieces) override {
    TaskUpdate update;
    *update.mutable_pieces() = pieces;
    send(update);
  }

  void located(const Task& task) override {
    TaskUpdate update;
    *update.mutable_located() = task;
    update.mutable_located()->clear_access();
    send(update);
  }

  void meet_at(const std::string& place) override {
    TaskUpdate update;
    update.set_meeting_place(place);
    send(update);
  }

  Files share(const fs::path& folder) override {
    TaskUpdate update;
    update.set_share(folder);
    return hand_over(update);
  }

  void adopt(const Files& files) override {
    TaskUpdate update;
    *update.mutable_adopted()->mutable_files() = files;
    send(update);
  }

  bool must_yield() const override { return must_yield_; }

 private:
  [[noreturn]] static void fail_without_worker() { fail(Code::kCancelled, "the worker has gone"); }

  bool wanted(v1::Event::Message::Level level) const {
    if (log_level_ == "error" || log_level_ == "critical") return false;
    return log_level_ != "warning" || level == v1::Event::Message::WARNING;
  }

  void send(const TaskUpdate& update) {
    if (!channel_.send(update)) fail_without_worker();
  }

  Files hand_over(const TaskUpdate& update) {
    send(update);
    std::unique_lock lock(mutex_);
    answered_.wait(lock, [&] { return sent_ || worker_has_gone_; });
    if (!sent_) fail_without_worker();
    return *std::exchange(sent_, std::nullopt);
  }

  void listen(const std::stop_token& stop) {
    const std::stop_callback on_stop(stop, [&] { channel_.stop_receiving(); });
    for (bool open = true; open; answered_.notify_all()) {
      internal::TaskCommand command;
      open = channel_.receive(command);
      const std::lock_guard lock(mutex_);
      worker_has_gone_ = !open;
      if (command.has_sent()) sent_ = command.sent().files();
      if (command.has_scores()) scores_ = command.scores();
      chats_.MergeFrom(command.chats());
      if (command.has_yield()) must_yield_ = true;
      if (command.has_task()) {
        task_ = command.task();
        must_yield_ = false;
        chats_.Clear();
      }
    }
  }

  void show_progress(const std::stop_token& stop) {
    TaskUpdate update;
    update.set_progressing(true);
    while (sleep_for(200ms, stop)) {
      if (made_progress.exchange(false)) channel_.send(update);
    }
  }

  Channel& channel_;
  int rank_ = 0;
  std::string log_level_;
  std::atomic<bool> must_yield_ = false;
  std::mutex mutex_;
  std::condition_variable answered_;
  std::optional<Task> task_;
  std::optional<Files> sent_;
  std::optional<v1::Scores> scores_;
  internal::ChatOrders chats_;
  bool worker_has_gone_ = false;
  std::jthread listener_;
  std::jthread health_file_;
};

TaskUpdate attempt(const std::function<v1::Summary()>& work) {
  TaskUpdate last;
  try {
    const v1::Summary summary = work();
    *last.mutable_done() = summary;
  } catch (const Yielded&) {
    last.set_yielded(true);
  } catch (const LacksScorer&) {
    last.set_lacks_scorer(true);
  } catch (const std::exception& exception) {
    const Error error = to_error(exception);
    last.mutable_failure()->set_code(static_cast<int>(error.code()));
    last.mutable_failure()->set_message(error.what());
    last.mutable_failure()->set_needs_smaller_layout(
        dynamic_cast<const NeedsSmallerLayout*>(&exception) != nullptr);
  }
  return last;
}

}  // namespace

std::optional<fs::path> find_input(const Task& task, const std::string& key) {
  const auto found = task.inputs().find(key);
  if (found == task.inputs().end()) return std::nullopt;
  return found->second;
}

fs::path prepared_folder(const Task& task) {
  return task.prepared_dir().empty() ? task.output_dir() : task.prepared_dir();
}

fs::path made_description(const Task& task) { return prepared_folder(task) / "model"; }

fs::path model_description(const Task& task) {
  const fs::path made = made_description(task);
  return fs::exists(made) ? made : fs::path(task.inputs().at(spec::kModelKey));
}

void serve_tasks(const std::function<v1::Summary(const Task&, Reporter&)>& work) {
  if (::fcntl(Process::kPassedDescriptor, F_GETFD) < 0)
    refuse("this command is only for hone-worker to start");
  Channel channel{Descriptor(Process::kPassedDescriptor)};
  ChannelReporter reporter(channel);
  while (const std::optional<Task> task = reporter.next_task()) {
    const TaskUpdate last = attempt([&] { return work(*task, reporter); });
    if (!channel.send(last) || !last.has_done()) return;
  }
}

}  // namespace hone
