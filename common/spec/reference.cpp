#include "common/spec/reference.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/base/proto_json.h"
#include "common/spec/foreign_keys.h"

namespace hone::spec {
namespace {

// Generated code drops comments, so the build also embeds protoc's full description of the file.
constexpr unsigned char kDescriptorSet[] = {
// NOLINT(modernize-avoid-c-arrays)
#include "job_spec.descriptor.inc"
};

std::string comment_of(const Field& field) {
  static const auto kFiles = [] {
    google::protobuf::FileDescriptorSet files;
    files.ParseFromArray(kDescriptorSet, sizeof kDescriptorSet);
    return files;
  }();
  using google::protobuf::DescriptorProto;
  using google::protobuf::FileDescriptorProto;
  const std::vector<int> path = {FileDescriptorProto::kMessageTypeFieldNumber,
                                 field.containing_type()->index(),
                                 DescriptorProto::kFieldFieldNumber, field.index()};
  for (const auto& place : kFiles.file(0).source_code_info().location()) {
    if (!std::equal(path.begin(), path.end(), place.path().begin(), place.path().end())) continue;
    std::string comment = place.leading_comments();
    std::erase(comment, '\n');
    return std::string(absl::StripAsciiWhitespace(comment));
  }
  return "";
}

std::string default_of(const Field& field) {
  if (!field.has_default_value()) return "";
  google::protobuf::FieldDescriptorProto declared;
  field.CopyTo(&declared);
  return declared.default_value();
}

std::string meaning_of(const Field& field) {
  std::string text = comment_of(field);
  const v1::Key& key = key_of(field);
  if (key.choices_size() > 0)
    text += fmt::format(" One of `{}`.", fmt::join(key.choices(), "`, `"));
  if (key.alias_size() > 0) text += fmt::format(" Also `{}`.", fmt::join(key.alias(), "`, `"));
  return text;
}

std::string wrapped(const std::string& text, const std::string& margin) {
  constexpr std::size_t kWidth = 94;
  std::string lines;
  std::string line;
  for (const auto piece : absl::StrSplit(text, ' ')) {
    const std::string word(piece);
    if (line.size() + word.size() >= kWidth) lines += margin + std::exchange(line, "") + "\n";
    line += " " + word;
  }
  return lines + margin + line + "\n";
}

std::string foreign_rows(bool refused) {
  std::string rows;
  for (const ForeignKeys& keys : foreign_keys()) {
    if (keys.refused != refused) continue;
    const std::string harmless =
        keys.harmless.empty() ? ""
                              : fmt::format(" (unless `{}`)", fmt::join(keys.harmless, "`, `"));
    rows += fmt::format("| `{}`{} | {} |\n", fmt::join(keys.names, "`, `"), harmless, keys.reason);
  }
  return rows;
}

}  // namespace

std::string help_text() {
  std::string text;
  for (const Field* field : all_fields()) {
    if (key_of(*field).has_group()) text += fmt::format("\n{}:\n", key_of(*field).group());
    const std::string fallback = default_of(*field);
    text += fmt::format("  --{}{}\n{}", field->name(), fallback.empty() ? "" : " = " + fallback,
                        wrapped(meaning_of(*field), "     "));
  }
  return text;
}

std::string reference_page() {
  std::string page =
      "# Job keys\n\n"
      "Generated from `proto/hone/v1/job_spec.proto` by `hone keys`. Each key can stand in a YAML "
      "or JSON\njob file, or be given as a flag.\n";
  for (const Field* field : all_fields()) {
    if (key_of(*field).has_group()) {
      page += fmt::format("\n## {}\n\n| Key | Default | Meaning |\n|---|---|---|\n",
                          key_of(*field).group());
    }
    const std::string fallback = default_of(*field);
    page += fmt::format("| `{}` | {} | {} |\n", field->name(),
                        fallback.empty() ? "" : "`" + fallback + "`", meaning_of(*field));
  }
  return page + "\n## Accepted with a notice\n\nThese keys of Trainer and TRL cannot change the " +
         "result.\n\n| Keys | Why |\n|---|---|\n" + foreign_rows(false) +
         "\n## Refused\n\nThese would change the result in a way that Hone does not offer. " +
         "`false`, `0` and an empty value\nare always accepted.\n\n| Keys | Instead "
         "|\n|---|---|\n" +
         foreign_rows(true);
}

Json describe_keys() {
  Json keys = Json::array();
  std::string group;
  for (const Field* field : all_fields()) {
    const v1::Key& key = key_of(*field);
    if (key.has_group()) group = key.group();
    keys.push_back({{"name", field->name()},
                    {"group", group},
                    {"type", field->is_repeated() ? "list" : field->cpp_type_name()},
                    {"default", default_of(*field)},
                    {"choices", std::vector(key.choices().begin(), key.choices().end())},
                    {"meaning", comment_of(*field)}});
  }
  return keys;
}

std::string yaml_comment(const Field& field) { return wrapped(meaning_of(field), "#"); }

std::string yaml_line(const v1::JobSpec& spec, const Field& field) {
  Json value = field_to_json(spec, &field);
  if (value.is_string()) {
    const std::string text = value;
    if ((key_of(field).json() || key_of(field).json_list()) && Json::accept(text))
      value = parse_json(text, field.name());
    if (key_of(field).paths() && text.find('\n') != std::string::npos) {
      value = std::vector<std::string>(absl::StrSplit(text, '\n'));
    }
  }
  return fmt::format("{}: {}\n", field.name(), value.dump());
}

}  // namespace hone::spec
