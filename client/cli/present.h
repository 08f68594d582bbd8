// Jobs and events as text and as JSON.
#pragma once

#include <string>
#include <vector>

#include "common/json.h"
#include "hone/v1/job.pb.h"

namespace hone::cli {

// Unlike protobuf's own JSON, it has counts as numbers and shows the fields that are 0.
Json to_json(const google::protobuf::Message& message);
// With `id` and `total_steps` added.
Json job_to_json(const v1::Job& job);

std::string describe(const v1::Event& event);
// In the local time zone.
std::string format_time(const google::protobuf::Timestamp& time);
std::int64_t total_bytes(const google::protobuf::RepeatedPtrField<v1::File>& files);

using Table = std::vector<std::vector<std::string>>;
void print_table(const Table& rows);
void print_json(const Json& json);

}  // namespace hone::cli
