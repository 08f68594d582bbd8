#include "common/base/proto_json.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/util/json_util.h>
#include <google/protobuf/util/time_util.h>

#include "common/base/files.h"

namespace hone {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// `index` is for a repeated field.
Json value_to_json(const Message& message, const FieldDescriptor* field, int index) {
  const auto& of = *message.GetReflection();
  const auto get = [&](auto single, auto repeated) -> decltype(auto) {
    return field->is_repeated() ? (of.*repeated)(message, field, index)
                                : (of.*single)(message, field);
  };
  using google::protobuf::Reflection;
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return get(&Reflection::GetInt32, &Reflection::GetRepeatedInt32);
    case FieldDescriptor::CPPTYPE_INT64:
      return get(&Reflection::GetInt64, &Reflection::GetRepeatedInt64);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return get(&Reflection::GetDouble, &Reflection::GetRepeatedDouble);
    case FieldDescriptor::CPPTYPE_BOOL:
      return get(&Reflection::GetBool, &Reflection::GetRepeatedBool);
    case FieldDescriptor::CPPTYPE_STRING:
      return get(&Reflection::GetString, &Reflection::GetRepeatedString);
    case FieldDescriptor::CPPTYPE_ENUM:
      return get(&Reflection::GetEnum, &Reflection::GetRepeatedEnum)->name();
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return to_json(field->is_repeated() ? of.GetRepeatedMessage(message, field, index)
                                          : of.GetMessage(message, field));
    default:
      fail(Code::kInternal, "{} has no JSON form", field->full_name());
  }
}

}  // namespace

Json field_to_json(const Message& message, const FieldDescriptor* field) {
  if (!field->is_repeated()) return value_to_json(message, field, 0);
  Json json = field->is_map() ? Json::object() : Json::array();
  for (int i = 0; i < message.GetReflection()->FieldSize(message, field); ++i) {
    Json item = value_to_json(message, field, i);
    if (field->is_map()) {
      json[item["key"].get<std::string>()] = item["value"];
    } else {
      json.push_back(item);
    }
  }
  return json;
}

Json to_json(const Message& message) {
  using google::protobuf::Timestamp;
  const auto* type = message.GetDescriptor();
  if (type == Timestamp::descriptor()) {
    return google::protobuf::util::TimeUtil::ToString(static_cast<const Timestamp&>(message));
  }
  Json json = Json::object();
  for (int i = 0; i < type->field_count(); ++i) {
    const FieldDescriptor* field = type->field(i);
    if (field->has_presence() && !message.GetReflection()->HasField(message, field)) continue;
    json[field->name()] = field_to_json(message, field);
  }
  return json;
}

void read_message(const fs::path& file, google::protobuf::Message& message) {
  const auto status = google::protobuf::util::JsonStringToMessage(read_json(file).dump(), &message);
  if (!status.ok()) refuse("{}: {}", file.string(), status.ToString());
}

std::string canonical_bytes(const google::protobuf::Message& message) {
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream sink(&bytes);
    google::protobuf::io::CodedOutputStream stream(&sink);
    stream.SetSerializationDeterministic(true);
    message.SerializeToCodedStream(&stream);
  }
  return bytes;
}

void take_known_fields(const Json& json, google::protobuf::Message& message) {
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  const auto status = google::protobuf::util::JsonStringToMessage(json.dump(), &message, options);
  if (!status.ok())
    refuse("it is no {}: {}", message.GetDescriptor()->name(), status.message().ToString());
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
