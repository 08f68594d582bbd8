#include "server/bus/bus.h"

#include <utility>

#include "common/base/error.h"

namespace hone::server {

Bus::Subscription::Subscription(Bus& bus, Topic topic, std::string group)
    : bus_(bus), topic_(topic), group_(std::move(group)) {
  const std::lock_guard lock(bus_.mutex_);
  join();
}

Bus::Subscription::~Subscription() {
  const std::lock_guard lock(bus_.mutex_);
  leave();
}

void Bus::Subscription::join() {
  Group& group = bus_.topics_[topic_][group_];
  entry_ = group.members.insert(group.members.end(), this);
  rounds_before_ = group.rounds;
}

void Bus::Subscription::leave() {
  Groups& groups = bus_.topics_[topic_];
  Group& group = groups[group_];
  group.members.erase(entry_);
  if (!group_.empty() && (has_news_ || !is_settled_)) group.wake(2);
  if (group.members.empty()) groups.erase(group_);
  if (groups.empty()) bus_.topics_.erase(topic_);
}

bool Bus::Subscription::wait_for(Seconds timeout) {
  std::unique_lock lock(bus_.mutex_);
  wake_.wait_for(lock, timeout, [&] { return has_news_ || bus_.closed_; });
  if (bus_.closed_) fail(Code::kUnavailable, "the server is stopping");
  is_settled_ &= !has_news_;
  return std::exchange(has_news_, false);
}

void Bus::Subscription::settle() {
  const std::lock_guard lock(bus_.mutex_);
  is_settled_ = true;
}

void Bus::Subscription::leave_group() {
  const std::lock_guard lock(bus_.mutex_);
  const bool has_missed = bus_.topics_[topic_][group_].rounds != rounds_before_;
  leave();
  group_.clear();
  join();
  has_news_ |= has_missed;
}

// One that is awake already may have looked too early, and will pass the news on.
void Bus::Group::wake(std::size_t most) const {
  for (Subscription* member : members) {
    if (most-- == 0) return;
    member->has_news_ = true;
    member->wake_.notify_one();
  }
}

void Bus::wake(Groups& groups) {
  for (auto& [name, group] : groups) {
    ++group.rounds;
    group.wake(name.empty() ? SIZE_MAX : 1);
  }
}

void Bus::deliver(Topic topic) {
  const std::lock_guard lock(mutex_);
  if (const auto found = topics_.find(topic); found != topics_.end()) wake(found->second);
}

void Bus::deliver_all() {
  const std::lock_guard lock(mutex_);
  for (auto& [topic, groups] : topics_) wake(groups);
}

void Bus::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  for (const auto& [topic, groups] : topics_) {
    for (const auto& [name, group] : groups) group.wake(SIZE_MAX);
  }
}

}  // namespace hone::server
