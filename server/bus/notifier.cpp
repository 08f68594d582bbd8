#include "server/bus/notifier.h"

#include <utility>

#include "common/base/error.h"

namespace hone::server {

Notifier::Subscription::Subscription(Notifier& notifier, Topic topic) : notifier_(notifier) {
  const std::lock_guard lock(notifier_.mutex_);
  entry_ = notifier_.subscriptions_.emplace(topic, this);
}

Notifier::Subscription::~Subscription() {
  const std::lock_guard lock(notifier_.mutex_);
  notifier_.subscriptions_.erase(entry_);
}

bool Notifier::Subscription::wait_for(std::chrono::duration<double> timeout) {
  std::unique_lock lock(notifier_.mutex_);
  wake_.wait_for(lock, timeout, [&] { return news_ || notifier_.closed_; });
  if (notifier_.closed_) fail(Code::kUnavailable, "the server is stopping");
  return std::exchange(news_, false);
}

void Notifier::notify(Topic topic) {
  const std::lock_guard lock(mutex_);
  for (auto [entry, end] = subscriptions_.equal_range(topic); entry != end; ++entry) {
    entry->second->news_ = true;
    entry->second->wake_.notify_one();
  }
}

void Notifier::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  for (const auto& [topic, subscription] : subscriptions_) subscription->wake_.notify_one();
}

}  // namespace hone::server
