#include "common/proto_json.h"

#include <google/protobuf/util/json_util.h>

#include "common/files.h"
#include "common/json.h"

namespace hone {

void read_message(const fs::path& file, google::protobuf::Message& message) {
  const auto status = google::protobuf::util::JsonStringToMessage(read_json(file).dump(), &message);
  if (!status.ok()) refuse("{}: {}", file.string(), status.ToString());
}

void write_message(const fs::path& file, const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = options.preserve_proto_field_names = true;
  std::string json;
  if (!MessageToJsonString(message, &json, options).ok()) {
    fail(Code::kInternal, "a {} has no JSON form", message.GetTypeName());
  }
  write_file(file, json);
}

}  // namespace hone
