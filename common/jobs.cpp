#include "common/jobs.h"

#include <google/protobuf/util/time_util.h>

#include <chrono>

namespace hone {

bool is_final(v1::Job::State state) {
  return state == v1::Job::SUCCEEDED || state == v1::Job::FAILED || state == v1::Job::CANCELLED;
}

std::vector<std::int64_t> checkpoints_to_drop(const std::vector<std::int64_t>& steps,
                                              std::int64_t limit, std::int64_t best_step) {
  std::vector<std::int64_t> dropped;
  for (const std::int64_t step : steps) {
    if (limit == 0 || std::ssize(steps) - std::ssize(dropped) <= limit) break;
    if (step != best_step && step != steps.back()) dropped.push_back(step);
  }
  return dropped;
}

google::protobuf::Timestamp timestamp_now() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return google::protobuf::util::TimeUtil::MillisecondsToTimestamp(
      std::chrono::duration_cast<std::chrono::milliseconds>(now).count());
}

v1::Event message_event(v1::Event::Message::Level level, const std::string& text) {
  v1::Event event;
  event.mutable_message()->set_level(level);
  event.mutable_message()->set_text(text);
  return event;
}

}  // namespace hone
