// Protobuf messages as JSON.
#pragma once

#include <google/protobuf/message.h>

#include <filesystem>

#include "common/base/json.h"

namespace hone {

// Unlike protobuf's own JSON, it has counts as numbers and shows the fields that are 0.
Json to_json(const google::protobuf::Message& message);
Json field_to_json(const google::protobuf::Message& message,
                   const google::protobuf::FieldDescriptor* field);

// Unlike SerializeAsString's, they are the same for equal messages that have maps.
std::string canonical_bytes(const google::protobuf::Message& message);

// Refuses a field that the message does not have.
void read_message(const std::filesystem::path& file, google::protobuf::Message& message);
// Passes over such fields.
void take_known_fields(const Json& json, google::protobuf::Message& message);
void write_message(const std::filesystem::path& file, const google::protobuf::Message& message);

}  // namespace hone
