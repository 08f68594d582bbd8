#include "worker/agent/child.h"

#include <absl/cleanup/cleanup.h>

#include <csignal>
#include <future>

#include "common/base/stop.h"
#include "common/tasks/task.h"
#include "data/staging/preparation.h"

namespace hone::agent {
namespace {

using internal::TaskCommand;
using internal::TaskUpdate;

class Child {
 public:
  Child(ChildProcess& child, const internal::Task& task, const Supervision& supervision)
      : task_(task),
        supervision_(supervision),
        keeper_(supervision.keeper),
        process_(child.process),
        channel_(child.channel) {}

  std::optional<Done> run() {
    const std::stop_callback on_stop(supervision_.stop, [&] { process_.signal(SIGKILL); });
    keeper_.set_waiting_for_child(true);
    TaskCommand start;
    *start.mutable_task() = task_;
    channel_.send(start);
    const std::stop_callback on_leave(supervision_.leave, [&] {
      TaskCommand leave;
      leave.set_yield(true);
      channel_.send(leave);
    });
    if (task_.has_device() && task_.job().kind() == v1::Job::CHAT)
      pulling_ = std::async(std::launch::async, &Child::pull_chats, this);
    const TaskUpdate last = relay_updates();
    if (pulling_.valid()) pulling_.get();
    if (publishing_.valid()) publishing_.get();
    if (scoring_.valid()) scoring_.get();
    keeper_.set_waiting_for_child(false);

    throw_if_stopped(supervision_.stop);
    if (last.has_done()) return Done{last.done(), adopted_};
    if (last.has_yielded()) return std::nullopt;
    if (last.has_lacks_scorer()) throw LacksScorer();
    if (last.failure().needs_smaller_layout()) throw NeedsSmallerLayout(last.failure().message());
    if (last.has_failure())
      throw Error(static_cast<Code>(last.failure().code()), last.failure().message());
    const std::string end = process_.wait();
    if (!task_.has_device()) data::fail_for_preparation(end);
    if (task_.job().spec().num_processes() > 1)
      fail(Code::kInternal, "the trainer of rank {} {}", task_.rank(), end);
    fail(Code::kInternal, "the trainer {}", end);
  }

 private:
  // Returns the last, which is empty if the child said none.
  TaskUpdate relay_updates() {
    const absl::Cleanup at_the_end = [&] {
      needs_no_scores_.request_stop();
      needs_no_chats_.request_stop();
    };
    for (TaskUpdate update; channel_.receive(update);) {
      keeper_.note_sign_of_life();
      if (update.has_done() || update.has_yielded() || update.has_lacks_scorer() ||
          update.has_failure())
        return update;
      if (update.has_event()) keeper_.post(update.event(), supervision_.stop);
      if (update.has_step()) {
        supervision_.on_step();
        keeper_.set_step(update.step());
      }
      if (update.has_meeting_place()) keeper_.set_meeting_place(update.meeting_place());
      if (update.has_located()) supervision_.on_located(update.located());
      if (update.has_adopted()) adopted_ = update.adopted().files();
      if (update.has_pieces()) supervision_.chats.push(update.pieces(), supervision_.stop);
      if (update.has_rollouts()) {
        if (scoring_.valid()) scoring_.get();
        scoring_ = std::async(std::launch::async, &Child::score, this, update.rollouts());
      }
      if (update.has_checkpoint() || update.has_share()) {
        if (publishing_.valid()) publishing_.get();
        publishing_ = std::async(std::launch::async, &Child::publish, this, update,
                                 std::exchange(adopted_, {}));
      }
    }
    return {};
  }

  void score(const v1::Rollouts& rollouts) try {
    TaskCommand answer;
    *answer.mutable_scores() = supervision_.score(rollouts, needs_no_scores_.get_token());
    channel_.send(answer);
  } catch (...) {
    process_.signal(SIGKILL);
    throw;
  }

  void pull_chats() try {
    for (TaskCommand news; !news.chats().leave();) {
      *news.mutable_chats() = supervision_.chats.pull(needs_no_chats_.get_token());
      if (news.chats().ByteSizeLong() > 0) channel_.send(news);
    }
  } catch (...) {
    if (needs_no_chats_.stop_requested()) return;
    process_.signal(SIGKILL);
    throw;
  }

  void publish(const TaskUpdate& written, const Files& adopted) try {
    keeper_.set_waiting_for_child(false);
    TaskCommand answer;
    Files& sent = *answer.mutable_sent()->mutable_files();
    if (written.has_share()) sent = supervision_.upload_share(written.share());
    if (written.has_checkpoint()) supervision_.publish(written.checkpoint(), adopted);
    keeper_.set_waiting_for_child(true);
    channel_.send(answer);
  } catch (...) {
    process_.signal(SIGKILL);
    throw;
  }

  const internal::Task& task_;
  const Supervision& supervision_;
  LeaseKeeper& keeper_;
  Process& process_;
  Channel& channel_;
  Files adopted_;
  std::future<void> publishing_;
  // Stopped once the child is to leave, or has ended.
  ChildStop needs_no_scores_{supervision_.leave};
  std::future<void> scoring_;
  std::stop_source needs_no_chats_;
  std::future<void> pulling_;
};

}  // namespace

std::optional<Done> run_child(ChildProcess& child, const internal::Task& task,
                              const Supervision& supervision) {
  return Child(child, task, supervision).run();
}

}  // namespace hone::agent
