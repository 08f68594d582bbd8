#include "data/rewards/json_schema.h"

#include <valijson/adapters/nlohmann_json_adapter.hpp>
#include <valijson/schema.hpp>
#include <valijson/schema_parser.hpp>
#include <valijson/validator.hpp>

namespace hone::data {
namespace {

const Json& target_of(const Json& root, const std::string& reference,
                      const std::string& source) try {
  if (!reference.starts_with('#'))
    refuse("{}: a $ref must lead into the schema itself, and '{}' does not", source, reference);
  return root.at(Json::json_pointer(reference.substr(1)));
} catch (const Json::exception&) {
  refuse("{}: the schema has no {}", source, reference);
}

// Follows the subschemas that apply to the same value, of which `path` has the earlier ones.
void refuse_cycles(const Json& root, const Json& schema, std::vector<const Json*> path,
                   const std::string& source) {
  if (!schema.is_structured()) return;
  if (std::ranges::count(path, &schema) > 0) refuse("{}: a $ref leads back to itself", source);
  path.push_back(&schema);
  static const std::set<std::string> kInPlace = {"allOf", "anyOf", "oneOf", "not",
                                                 "if",    "then",  "else"};
  for (const auto& [key, value] : schema.items()) {
    if (key == "$ref" && value.is_string())
      refuse_cycles(root, target_of(root, value, source), path, source);
    if (schema.is_array() || kInPlace.contains(key)) refuse_cycles(root, value, path, source);
  }
}

// The library would pass over later keywords, and overflow its stack on a reference without an end.
void check_schema(const Json& root, const Json& schema, const std::string& source) {
  static const std::set<std::string> kLater = {
      "prefixItems",       "unevaluatedItems", "unevaluatedProperties",
      "dependentRequired", "dependentSchemas", "minContains",
      "maxContains",       "$dynamicRef",      "$recursiveRef"};
  if (!schema.is_structured()) return;
  if (schema.contains("$ref")) refuse_cycles(root, schema, {}, source);
  for (const auto& [key, value] : schema.items()) {
    if (kLater.contains(key))
      refuse("{}: {} is not supported; write the schema in draft 7", source, key);
    check_schema(root, value, source);
  }
}

}  // namespace

std::function<bool(const Json&)> compile_schema(const Json& schema, const std::string& source) {
  using Adapter = valijson::adapters::NlohmannJsonAdapter;
  check_schema(schema, schema, source);
  const auto compiled = std::make_shared<valijson::Schema>();
  try {
    const nlohmann::json plain = schema;
    valijson::SchemaParser().populateSchema(Adapter(plain), *compiled);
  } catch (const std::exception& error) {
    refuse("{}: schema: {}", source, error.what());
  }
  return [compiled, source](const Json& value) {
    const nlohmann::json plain = value;
    try {
      return valijson::Validator().validate(*compiled, Adapter(plain), nullptr);
    } catch (const std::exception& error) {
      refuse("{}: schema: {}", source, error.what());
    }
  };
}

}  // namespace hone::data
