#include "common/spec/parse.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "common/base/json.h"
#include "common/base/limits.h"
#include "common/base/text.h"
#include "common/spec/foreign_keys.h"
#include "common/spec/keys.h"

namespace hone::spec {
namespace {

// A key as the user gave it. A flag's words are a sequence if there are several.
struct Setting {
  std::string key;
  YAML::Node value;
  // "job.yaml, line 3: ", or nothing for a flag.
  std::string place;
  bool bare = false;
};

std::string normalised(std::string key) {
  std::ranges::replace(key, '-', '_');
  return plain_name(key);
}

constexpr int kDeepest = 32;

// Aliases let a small file stand for a huge tree, or an endless one. Long text counts as many
// values.
bool is_bounded(const YAML::Node& node, std::int64_t& values_left, int depth = 0) {
  values_left -= 1 + std::ssize(node.Scalar()) / 64;
  if (depth > kDeepest || values_left < 0) return false;
  return std::all_of(node.begin(), node.end(), [&](const auto& item) {
    if (!node.IsMap()) return is_bounded(item, values_left, depth + 1);
    return is_bounded(item.first, values_left, depth + 1) &&
           is_bounded(item.second, values_left, depth + 1);
  });
}

// The mapping, and whether the file is JSON.
std::pair<YAML::Node, bool> load_mapping(const std::string& path, ReadText read) {
  if (std::error_code no_size; fs::file_size(path, no_size) > limits::kSpecBytes && !no_size) {
    refuse("{} is too large for a job file, which may have {}; is it a data file?", path,
           format_bytes(limits::kSpecBytes));
  }
  // yaml-cpp reads JSON, except for the escapes that json.dump writes for an emoji.
  const std::string text = read(path);
  const bool is_json = Json::accept(text);
  YAML::Node root;
  try {
    root = YAML::Load(is_json ? parse_json(text, path).dump() : text);
  } catch (const YAML::Exception& error) {
    refuse("{}, line {}: {}", path, error.mark.line + 1, error.msg);
  }
  if (!root.IsNull() && !root.IsMap()) refuse("{}: expected lines of `key: value`", path);

  if (std::int64_t left = limits::kSpecValues; !is_bounded(root, left)) {
    refuse("{} has more than {} values, or is nested more than {} deep", path, limits::kSpecValues,
           kDeepest);
  }
  return {root, is_json};
}

std::vector<Setting> read_job_file(const std::string& path, ReadText read) {
  const auto [root, is_json] = load_mapping(path, read);
  std::vector<Setting> settings;
  std::set<std::string> seen;
  for (const auto& entry : root) {
    const std::string key = normalised(entry.first.Scalar());
    const std::string place =
        is_json ? path + ": " : fmt::format("{}, line {}: ", path, entry.first.Mark().line + 1);
    if (!seen.insert(key).second) refuse("{}{} is set twice", place, key);
    settings.push_back({key, entry.second, place});
  }
  return settings;
}

// As HfArgumentParser has it, `--no_KEY` is `--KEY false`.
constexpr std::string_view kNegation = "no_";

bool is_negation(const std::string& key) {
  const auto is_known = [](const std::string& name) {
    return find_field(name) || std::ranges::any_of(foreign_keys(), [&](const ForeignKeys& keys) {
             return std::ranges::count(keys.names, name) > 0;
           });
  };
  return key.starts_with(kNegation) && !is_known(key) && is_known(key.substr(kNegation.size()));
}

std::vector<Setting> read_flags(std::span<const std::string> words) {
  std::vector<Setting> settings;
  for (std::size_t at = 0; at < words.size();) {
    const std::string& flag = words[at++];
    if (!flag.starts_with("--"))
      refuse("expected a flag, got '{}'; one job file comes first", flag);
    const std::size_t equals = flag.find('=');
    std::vector<std::string> values;
    if (equals != std::string::npos) values.push_back(flag.substr(equals + 1));
    while (at < words.size() && !words[at].starts_with("--")) values.push_back(words[at++]);

    const bool bare = values.empty();
    std::string key = normalised(flag.substr(2, equals - 2));
    const bool negates = bare && is_negation(key);
    if (negates) key.erase(0, kNegation.size());
    if (bare) values.emplace_back(negates ? "false" : "true");
    settings.push_back(
        {key, values.size() == 1 ? YAML::Node(values[0]) : YAML::Node(values), "", bare});
  }
  return settings;
}

std::optional<bool> to_bool(const std::string& text) {
  if (absl::EqualsIgnoreCase(text, "on")) return true;
  if (absl::EqualsIgnoreCase(text, "off")) return false;
  bool value = false;
  return absl::SimpleAtob(text, &value) ? std::optional(value) : std::nullopt;
}

std::string scalar(const YAML::Node& value) {
  if (!value.IsScalar()) refuse("expected one value, got several");
  return checked_utf8(value.Scalar(), "not UTF-8");
}

double to_number(const std::string& text) {
  double number = 0;
  if (!absl::SimpleAtod(text, &number) || !std::isfinite(number)) {
    refuse("expected a number, got '{}'", text);
  }
  return number;
}

std::int64_t to_integer(const std::string& text) {
  if (std::int64_t integer = 0; absl::SimpleAtoi(text, &integer)) return integer;
  const double number = to_number(text);
  if (number != std::trunc(number) || std::abs(number) > 1e15) {
    refuse("expected a whole number, got '{}'", text);
  }
  return static_cast<std::int64_t>(number);
}

std::vector<std::string> to_list(const Field& field, const YAML::Node& value) {
  const bool is_verbatim = key_of(field).verbatim();
  if (!value.IsSequence()) {
    // A script may give a flag its list as JSON. A token such as `[1]` stays a token.
    const Json listed = Json::parse(scalar(value), nullptr, /*allow_exceptions=*/false);
    const auto is_item = [&](const Json& item) {
      return item.is_string() || (item.is_number() && !is_verbatim);
    };
    if (!listed.is_array() || listed.empty() || !std::ranges::all_of(listed, is_item))
      return split_list(scalar(value), is_verbatim ? "," : ", ");
    std::vector<std::string> items;
    for (const Json& item : listed)
      items.push_back(item.is_string() ? item.get<std::string>() : item.dump());
    return items;
  }
  std::vector<std::string> items;
  for (const YAML::Node& item : value)
    std::ranges::copy(is_verbatim ? std::vector{scalar(item)} : split_list(scalar(item), ", "),
                      std::back_inserter(items));
  return items;
}

// Words that are not in quotes mean what they do to PyYAML, for which `no` is false.
std::string to_json_text(const YAML::Node& node) {
  if (node.IsNull()) return "null";
  if (node.IsScalar()) {
    const std::string text = scalar(node);
    const bool is_quoted = node.Tag() == "!";
    if (const auto on = to_bool(text); on && text.size() > 1 && !is_quoted)
      return *on ? "true" : "false";
    const bool is_number =
        !is_quoted && text.find_first_not_of("0123456789+-.eE") == std::string::npos;
    return is_number && Json::accept(text) ? text : Json(text).dump();
  }
  std::vector<std::string> items;
  for (const auto& item : node) {
    items.push_back(node.IsMap() ? Json(scalar(item.first)).dump() + ":" + to_json_text(item.second)
                                 : to_json_text(item));
  }
  const std::string joined = fmt::to_string(fmt::join(items, ","));
  return node.IsMap() ? "{" + joined + "}" : "[" + joined + "]";
}

// A string key that takes `true`, as gradient_checkpointing does, takes it in every spelling.
bool takes_boolean(const Field& field) {
  const auto& choices = key_of(field).choices();
  return field.cpp_type() == Field::CPPTYPE_BOOL || field.name() == "resume_from_checkpoint" ||
         field.name() == "hub_token" || field.name() == "fsdp" ||
         std::count(choices.begin(), choices.end(), "true") > 0;
}

std::string to_text(const Field& field, const YAML::Node& value) {
  if (key_of(field).json_list() ? !value.IsScalar() : key_of(field).json() && value.IsMap())
    return parse_json(to_json_text(value), "").dump();
  if (field.name() == "validation_file" && value.IsMap())
    refuse("expected paths; several sets with names go under validation_sets");
  if (key_of(field).paths() && value.IsSequence()) {
    std::vector<std::string> paths;
    for (const YAML::Node& item : value) paths.push_back(scalar(item));
    return fmt::to_string(fmt::join(paths, "\n"));
  }
  std::string text = scalar(value);
  if (const auto on = to_bool(text); on && takes_boolean(field)) return *on ? "true" : "false";
  return text;
}

void assign(v1::JobSpec& spec, const Field& field, const Setting& setting) {
  const auto& reflection = *v1::JobSpec::GetReflection();
  reflection.ClearField(&spec, &field);
  if (setting.value.IsNull()) return;
  if (setting.bare && !takes_boolean(field)) refuse("expected a value");

  if (field.is_repeated()) {
    for (const std::string& item : to_list(field, setting.value))
      reflection.AddString(&spec, &field, item);
    return;
  }
  const std::string text = to_text(field, setting.value);
  switch (field.cpp_type()) {
    case Field::CPPTYPE_BOOL:
      if (text != "true" && text != "false") refuse("expected true or false, got '{}'", text);
      reflection.SetBool(&spec, &field, text == "true");
      break;
    case Field::CPPTYPE_INT64:
      reflection.SetInt64(&spec, &field, to_integer(text));
      break;
    case Field::CPPTYPE_DOUBLE:
      reflection.SetDouble(&spec, &field, to_number(text));
      break;
    default:
      reflection.SetString(&spec, &field, text);
  }
}

bool is_harmless(const ForeignKeys& keys, const YAML::Node& value) {
  if (value.IsSequence() && value.size() == 1) return is_harmless(keys, value[0]);
  if (!value.IsScalar()) return value.size() == 0;
  const std::string text = absl::AsciiStrToLower(value.Scalar());
  return text.empty() || text == "none" || to_bool(text) == false ||
         std::ranges::count(keys.harmless, text) > 0;
}

void apply(const Setting& setting, Parsed& parsed, bool advises) {
  if (const Field* field = find_field(setting.key)) {
    try {
      assign(parsed.spec, *field, setting);
    } catch (const Error& error) {
      refuse("{}{}: {}", setting.place, setting.key, error.what());
    }
    return;
  }
  for (const ForeignKeys& keys : foreign_keys()) {
    if (std::ranges::count(keys.names, setting.key) == 0) continue;
    if (keys.refused && !is_harmless(keys, setting.value)) {
      refuse("{}{} is not supported: {}", setting.place, setting.key, keys.reason);
    }
    if (!keys.refused && !setting.value.IsNull()) {
      parsed.notices.push_back(fmt::format("{} has no effect: {}", setting.key, keys.reason));
    }
    return;
  }
  refuse("{}unknown key '{}'{}", setting.place, setting.key,
         advises ? advice_for_key(setting.key) : "");
}

std::string identity(const Setting& setting) {
  const Field* field = find_field(setting.key);
  return field ? field->name() : setting.key;
}

}  // namespace

Json read_settings(const std::string& path, ReadText read) {
  const YAML::Node root = load_mapping(path, read).first;
  return root.IsNull() ? Json::object() : parse_object(to_json_text(root), path);
}

void set_key(Parsed& parsed, const std::string& key, const Json& value) {
  apply({key, YAML::Load(value.dump()), ""}, parsed, true);
}

std::vector<std::string> split_list(std::string_view text, std::string_view separators) {
  std::vector<std::string> items(1);
  for (int depth = 0; const char letter : text) {
    if (std::strchr("([{", letter)) ++depth;
    if (std::strchr(")]}", letter) && depth > 0) --depth;
    if (depth == 0 && separators.find(letter) != std::string_view::npos) {
      items.emplace_back();
    } else {
      items.back() += letter;
    }
  }
  for (std::string& item : items) absl::StripAsciiWhitespace(&item);
  std::erase(items, "");
  return items;
}

Parsed parse(const std::vector<std::string>& arguments, ReadText read) {
  const bool has_file = !arguments.empty() && !arguments.front().starts_with("--");
  std::vector<Setting> settings;
  if (has_file) settings = read_job_file(arguments.front(), read);
  for (const Setting& flag : read_flags(std::span(arguments).subspan(has_file ? 1 : 0))) {
    settings.push_back(flag);
  }

  Parsed parsed;
  Problems problems;
  std::map<std::string, const Setting*> last;
  for (const Setting& setting : settings) last[identity(setting)] = &setting;
  for (const Setting& setting : settings) {
    if (last[identity(setting)] != &setting) continue;
    problems.collect([&] { apply(setting, parsed, problems.count() < Problems::kMostShown); });
  }
  problems.refuse_if_any();
  return parsed;
}

}  // namespace hone::spec
