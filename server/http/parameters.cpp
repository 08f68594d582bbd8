#include "server/http/parameters.h"

#include "common/base/text.h"

namespace hone::server::http {

Parameters::Parameters(Json object, std::string path)
    : object_(std::move(object)), path_(std::move(path)) {}

Parameters Parameters::of_text(const Strings& values) {
  Parameters parameters(Json::object());
  parameters.is_text_ = true;
  for (const auto& [name, value] : values) parameters.object_[name] = checked_utf8(value, name);
  return parameters;
}

std::string Parameters::full_name(const std::string& name) const {
  return path_.empty() ? name : path_ + "." + name;
}

void Parameters::refuse(const std::string& name, const std::string& fault) const {
  throw ApiError(400, fmt::format("{} {}", full_name(name), fault), full_name(name));
}

Json Parameters::take(const std::string& name) {
  read_.insert(name);
  return object_.value(name, Json());
}

std::optional<std::string> Parameters::text(const std::string& name) {
  const Json value = take(name);
  if (value.is_null()) return std::nullopt;
  if (!value.is_string()) refuse(name, "must be a string");
  return value.get<std::string>();
}

std::string Parameters::required_text(const std::string& name) {
  std::string value = text(name).value_or("");
  if (value.empty()) refuse(name, "is missing");
  return value;
}

std::optional<bool> Parameters::flag(const std::string& name) {
  const Json value = take(name);
  if (value.is_null()) return std::nullopt;
  if (!value.is_boolean()) refuse(name, "must be true or false");
  return value.get<bool>();
}

std::optional<double> Parameters::number(const std::string& name, double least, double most) {
  Json value = take(name);
  if (value.is_null()) return std::nullopt;
  if (is_text_) value = Json::parse(value.get<std::string>(), nullptr, /*allow_exceptions=*/false);
  if (!value.is_number() || value.get<double>() < least || value.get<double>() > most)
    refuse(name, fmt::format("must be a number from {:.12g} to {:.12g}", least, most));
  return value.get<double>();
}

std::optional<std::int64_t> Parameters::integer(const std::string& name, std::int64_t least,
                                                std::int64_t most) {
  const std::optional<double> value =
      number(name, static_cast<double>(least), static_cast<double>(most));
  if (!value) return std::nullopt;
  if (const Json exact = take(name); exact.is_number_integer()) return exact.get<std::int64_t>();
  if (*value != std::trunc(*value) || std::abs(*value) > 0x1p53)
    refuse(name, "must be a whole number");
  return static_cast<std::int64_t>(*value);
}

Json Parameters::list(const std::string& name) {
  const Json value = take(name);
  if (!value.is_null() && !value.is_array()) refuse(name, "must be a list");
  return value.is_null() ? Json::array() : value;
}

Parameters Parameters::object(const std::string& name) {
  const Json value = take(name);
  if (!value.is_null() && !value.is_object()) refuse(name, "must be an object");
  return Parameters(value.is_null() ? Json::object() : value, full_name(name));
}

void Parameters::drop_auto() {
  for (Json& value : object_) {
    if (value == "auto") value = nullptr;
  }
}

void Parameters::refuse_unless(const std::string& name, const Json& harmless,
                               const std::string& reason) {
  const Json value = take(name);
  if (value.is_null() || std::ranges::count(harmless, value) > 0) return;
  throw ApiError(400, fmt::format("{} is not supported: {}", full_name(name), reason),
                 full_name(name), "unsupported_parameter");
}

void Parameters::refuse_unread() const {
  for (const auto& [name, value] : object_.items()) {
    if (read_.contains(name) || value.is_null()) continue;
    throw ApiError(400,
                   fmt::format("Hone does not support {:.100}{}", full_name(name),
                               suggestion(name, {read_.begin(), read_.end()})),
                   full_name(name), "unsupported_parameter");
  }
}

}  // namespace hone::server::http
