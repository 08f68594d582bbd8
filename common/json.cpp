#include "common/json.h"

#include <absl/strings/str_replace.h>

#include <algorithm>

#include "common/files.h"
#include "common/text.h"

namespace hone {
namespace {

// Copying and printing a value recurse, so its depth needs a bound.
constexpr std::size_t kDeepest = 100;
constexpr std::int64_t kLargestFile = 16 << 20;

template <class Value>
bool is_too_deep(const Value& value, std::size_t depth = 0) {
  if (!value.is_structured()) return false;
  return depth == kDeepest || std::any_of(value.begin(), value.end(), [&](const Value& inner) {
           return is_too_deep(inner, depth + 1);
         });
}

std::string opening(std::string_view source) {
  return source.empty() ? "" : fmt::format("{}: ", source);
}

}  // namespace

std::string describe(const Json::exception& error) {
  std::string_view text = error.what();
  text.remove_prefix(text.find("] ") + 2);
  return std::string(text.substr(0, text.find("; last read")));
}

template <class Value>
Value parse_json(std::string_view text, std::string_view source) {
  try {
    Value value = Value::parse(text);
    if (is_too_deep(value)) refuse("{}it is nested more than {} deep", opening(source), kDeepest);
    return value;
  } catch (const Json::exception& error) {
    // In one line of a file, the library's "line 1" would mislead.
    const bool one_line = text.find('\n') == std::string_view::npos;
    refuse("{}not valid JSON: {}", opening(source),
           absl::StrReplaceAll(describe(error), {{one_line ? "line 1, " : "", ""}}));
  }
}
template Json parse_json(std::string_view, std::string_view);
template nlohmann::json parse_json(std::string_view, std::string_view);

template <class Value>
Value parse_object(std::string_view text, std::string_view source) {
  auto object = parse_json<Value>(text, source);
  if (!object.is_object())
    refuse("{}expected a JSON object, got {}", opening(source), object.type_name());
  return object;
}
template Json parse_object(std::string_view, std::string_view);
template nlohmann::json parse_object(std::string_view, std::string_view);

std::string checked_utf8(const std::string& text, std::string_view source) {
  try {
    Json(text).dump();
    return text;
  } catch (const Json::exception& error) {
    refuse("{}: {}", source, describe(error));
  }
}

Json read_json(const fs::path& file) {
  if (std::error_code no_size; fs::file_size(file, no_size) > kLargestFile && !no_size) {
    refuse("{} is larger than {}", file.string(), format_bytes(kLargestFile));
  }
  return parse_object(read_file(file), file.string());
}

Json read_optional_json(const fs::path& file) {
  return fs::exists(file) ? read_json(file) : Json::object();
}

void write_json(const fs::path& file, const Json& json) { write_file(file, json.dump(2) + "\n"); }

void Fields::refuse_unread() const {
  for (const auto& [key, value] : object_.items()) {
    if (asked_.contains(key)) continue;
    if (asked_.empty()) refuse("{}: unknown key '{}'; it takes none", source_, key);
    refuse("{}: unknown key '{}'; it takes {}", source_, key, fmt::join(asked_, ", "));
  }
}

}  // namespace hone
