// Files that hold a protobuf message as JSON.
#pragma once

#include <google/protobuf/message.h>

#include <filesystem>

namespace hone {

// Refuses a field that the message does not have.
void read_message(const std::filesystem::path& file, google::protobuf::Message& message);
void write_message(const std::filesystem::path& file, const google::protobuf::Message& message);

}  // namespace hone
