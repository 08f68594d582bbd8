#pragma once

#include <cmath>
#include <concepts>
#include <filesystem>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "common/base/error.h"

// The library would cast any number to the integer type that is asked for, making 2 of 2.5 and
// wrapping what is too large. With this, every conversion refuses such a number, in lists too.
template <std::integral Integer>
  requires(!std::same_as<Integer, bool>)
struct nlohmann::adl_serializer<Integer> {
  static void to_json(auto& value, Integer number) { nlohmann::to_json(value, number); }

  static void from_json(const auto& value, Integer& number) {
    if (value.is_number()) {
      using Limits = std::numeric_limits<Integer>;
      const auto exact = value.template get<long double>();
      if (exact != std::trunc(exact)) refuse_number(value.dump() + " is not a whole number");
      if (exact < Limits::min() || exact > Limits::max()) {
        refuse_number(
            fmt::format("{} is not between {} and {}", value.dump(), Limits::min(), Limits::max()));
      }
    }
    nlohmann::from_json(value, number);
  }

 private:
  [[noreturn]] static void refuse_number(const std::string& fault) {
    constexpr int kNumberOverflow = 406;
    throw nlohmann::json::out_of_range::create(kNumberOverflow, fault, nullptr);
  }
};

namespace hone {

// Keeps the order of keys, which chat templates print. Its look-ups take linear time, so a large
// object, such as a vocabulary, is a plain nlohmann::json.
using Json = nlohmann::ordered_json;

// What is wrong, without the library's own error number.
std::string describe(const Json::exception& error);

// Parse JSON from outside, as either of the two types. `source`, if any, names the text in the
// error.
template <class Value = Json>
Value parse_json(std::string_view text, std::string_view source);
template <class Value = Json>
Value parse_object(std::string_view text, std::string_view source);

// Refuses text that is not UTF-8, which neither JSON nor protobuf can carry.
std::string checked_utf8(const std::string& text, std::string_view source);

Json read_json(const std::filesystem::path& file);
// An empty object if there is no such file.
Json read_optional_json(const std::filesystem::path& file);
void write_json(const std::filesystem::path& file, const Json& json);
// With the spaces that Python's json.dumps writes.
std::string python_json(const Json& value);

// Typed access to a JSON object from a user's file, in which null means unset. A value of the wrong
// type is refused by name.
class Fields {
 public:
  Fields(Json object, std::string source)
      : object_(std::move(object)), source_(std::move(source)) {}

  template <class T>
  std::optional<T> find(const std::string& key) {
    asked_.insert(key);
    const auto found = object_.find(key);
    if (found == object_.end() || found->is_null()) return std::nullopt;
    try {
      return found->template get<T>();
    } catch (const Json::exception& error) {
      refuse("{}: {}: {}", source_, key, describe(error));
    }
  }

  template <class T>
  T get(const std::string& key, const T& fallback) {
    return find<T>(key).value_or(fallback);
  }

  template <class T>
  T require(const std::string& key) {
    if (auto value = find<T>(key)) return *value;
    refuse("{}: {} is missing", source_, key);
  }

  // Whether the key is there, even as null.
  bool mentions(const std::string& key) const { return object_.contains(key); }
  const std::string& source() const { return source_; }
  // The keys that have been asked for so far.
  const std::set<std::string>& asked() const { return asked_; }
  // Refuses any key that nothing has asked for.
  void refuse_unread() const;

 private:
  Json object_;
  std::string source_;
  std::set<std::string> asked_;
};

}  // namespace hone
