#include "common/base/json.h"

#include <absl/strings/str_replace.h>

#include <unordered_map>

#include "common/base/files.h"
#include "common/base/text.h"

namespace hone {
namespace {

// Copying and printing a value recurse, so its depth needs a bound.
constexpr std::size_t kDeepest = 100;
constexpr std::int64_t kLargestFile = 16 << 20;

// Builds a value from the parser's events. The library's own builder has no bound on depth, and
// looks each key of an ordered object up among all the earlier ones.
template <class Value>
class JsonBuilder {
 public:
  explicit JsonBuilder(std::string opening) : opening_(std::move(opening)) {}

  Value take() { return std::move(root_); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  bool binary(typename Value::binary_t& /*value*/) { return false; }
  bool start_array(std::size_t /*size*/) { return open(); }
  bool start_object(std::size_t /*size*/) { return open(); }
  bool key(std::string& name) {
    open_.back().keys.push_back(std::move(name));
    return true;
  }

  bool end_array() { return add(close().values); }

  // A key that comes twice keeps its first place and its last value, as in Python.
  bool end_object() {
    auto [keys, values] = close();
    typename Value::object_t object;
    if constexpr (std::is_same_v<Value, Json>) {
      std::unordered_map<std::string_view, std::size_t> places;
      object.reserve(keys.size());
      for (std::size_t at = 0; at < keys.size(); ++at) {
        const auto [place, is_new] = places.try_emplace(keys[at], object.size());
        if (is_new) object.emplace_back(keys[at], nullptr);
        (object.begin() + place->second)->second = std::move(values[at]);
      }
    } else {
      for (std::size_t at = 0; at < keys.size(); ++at)
        object[std::move(keys[at])] = std::move(values[at]);
    }
    return add(std::move(object));
  }

  template <class Exception>
  bool parse_error(std::size_t /*at*/, const std::string& /*token*/, const Exception& error) {
    throw error;
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    std::vector<Value> values;
  };

  bool add(Value value) {
    (open_.empty() ? root_ : open_.back().values.emplace_back()) = std::move(value);
    return true;
  }

  bool open() {
    if (open_.size() == kDeepest) refuse("{}it is nested more than {} deep", opening_, kDeepest);
    open_.emplace_back();
    return true;
  }

  Container close() {
    Container last = std::move(open_.back());
    open_.pop_back();
    return last;
  }

  std::string opening_;
  std::vector<Container> open_;
  Value root_;
};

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
    JsonBuilder<Value> builder(opening(source));
    Value::sax_parse(text, &builder);
    return builder.take();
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

std::string python_json(const Json& value) {
  if (!value.is_structured()) return value.dump();
  std::vector<std::string> items;
  for (const auto& [key, item] : value.items())
    items.push_back((value.is_object() ? Json(key).dump() + ": " : "") + python_json(item));
  const std::string joined = fmt::to_string(fmt::join(items, ", "));
  return value.is_object() ? "{" + joined + "}" : "[" + joined + "]";
}

void Fields::refuse_unread() const {
  for (const auto& [key, value] : object_.items()) {
    if (asked_.contains(key)) continue;
    if (asked_.empty()) refuse("{}: unknown key '{}'; it takes none", source_, key);
    refuse("{}: unknown key '{}'; it takes {}", source_, key, fmt::join(asked_, ", "));
  }
}

}  // namespace hone
