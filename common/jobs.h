// Facts about jobs that the server and its clients must agree on.
#pragma once

#include <cstdint>
#include <vector>

#include "hone/v1/job.pb.h"

namespace hone {

bool is_final(v1::Job::State state);

// Which of the ascending `steps` go under `save_total_limit`: the oldest, but never the newest or
// the best. A limit of 0 keeps all.
std::vector<std::int64_t> checkpoints_to_drop(const std::vector<std::int64_t>& steps,
                                              std::int64_t limit, std::int64_t best_step);

google::protobuf::Timestamp timestamp_now();
v1::Event message_event(v1::Event::Message::Level level, const std::string& text);

}  // namespace hone
