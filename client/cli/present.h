// Jobs and events as text and as JSON.
#pragma once

#include <string>
#include <vector>

#include "common/base/proto_json.h"
#include "common/report/events.h"
#include "hone/v1/job.pb.h"

namespace hone::cli {

// With `id` and `total_steps` added.
Json job_to_json(const v1::Job& job);

using report::describe;
// "worker lost"
std::string describe(v1::Interruption::Cause cause);
// In the local time zone.
std::string format_time(const google::protobuf::Timestamp& time);

using Table = std::vector<std::vector<std::string>>;
// Control characters are shown as escapes, since a cell may be another user's text.
void print_table(Table rows);
void print_json(const Json& json);

}  // namespace hone::cli
