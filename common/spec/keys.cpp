#include "common/spec/keys.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <cmath>

#include "common/base/error.h"

namespace hone::spec {

std::vector<const Field*> all_fields() {
  const auto* message = v1::JobSpec::descriptor();
  std::vector<const Field*> fields;
  fields.reserve(message->field_count());
  for (int i = 0; i < message->field_count(); ++i) fields.push_back(message->field(i));
  return fields;
}

const v1::Key& key_of(const Field& field) { return field.options().GetExtension(v1::key); }

const Field* find_field(const std::string& name) {
  for (const Field* field : all_fields()) {
    const auto& aliases = key_of(*field).alias();
    if (field->name() == name || std::count(aliases.begin(), aliases.end(), name) > 0) return field;
  }
  return nullptr;
}

std::vector<std::string> all_names() {
  std::vector<std::string> names;
  for (const Field* field : all_fields()) {
    names.push_back(field->name());
    names.insert(names.end(), key_of(*field).alias().begin(), key_of(*field).alias().end());
  }
  return names;
}

bool is_set(const v1::JobSpec& spec, const Field& field) {
  const auto& reflection = *v1::JobSpec::GetReflection();
  return field.is_repeated() ? reflection.FieldSize(spec, &field) > 0
                             : reflection.HasField(spec, &field);
}

std::vector<double> numbers_in(const google::protobuf::RepeatedPtrField<std::string>& texts,
                               std::string_view key) {
  std::vector<double> numbers;
  for (const std::string& text : texts) {
    if (!absl::SimpleAtod(text, &numbers.emplace_back()) || !std::isfinite(numbers.back()))
      refuse("{}: '{}' is not a number", key, text);
  }
  return numbers;
}

}  // namespace hone::spec
