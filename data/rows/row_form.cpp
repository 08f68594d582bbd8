#include "data/rows/row_form.h"

#include <algorithm>

#include "common/base/text.h"
#include "data/rows/shape_advice.h"

namespace hone::data {
namespace {

using Kind = Shape::Kind;
using Names = std::vector<std::string>;

const Names& message_fields() {
  static const Names kFields = {"role", "content", "reasoning_content", "tool_calls", "weight"};
  return kFields;
}

const Names& known_roles() {
  static const Names kRoles = {"system", "developer", "user",     "assistant",
                               "tool",   "ipython",   "function", "function_call"};
  return kRoles;
}

bool is_in(const Names& names, const std::string& name) {
  return std::ranges::find(names, name) != names.end();
}

bool reads(const Shape& shape, const std::string& name) {
  return is_in(shape.required, name) || is_in(shape.optional, name);
}

bool holds_media(const std::string& name, const Json& value) {
  static const Names kFields = {"image", "images", "video", "videos", "audio", "audios"};
  return is_in(kFields, name) && !is_blank(value) && !unquoted(value).empty();
}

void refuse_python_messages(const Json& value, std::string_view field) {
  if (!value.is_string()) return;
  const std::string_view text = stripped(value.get_ref<const std::string&>());
  const auto has = [&](const char* key) { return text.find(key) != std::string_view::npos; };
  if (!text.starts_with("[{'") ||
      !((has("'role':") && has("'content':")) || (has("'from':") && has("'value':"))))
    return;
  refuse(
      "{} holds messages in Python's single quotes, as DataFrame.to_csv writes them; save the rows "
      "with to_json(orient='records', lines=True)",
      field);
}

void refuse_preferences(const Names& names) {
  for (const char* rejected : {"rejected", "rejected_response", "non_preferred_output"}) {
    if (!is_in(names, rejected)) continue;
    refuse(
        "it is a preference pair: set method to dpo, kto or reward, or to learn one side alone, "
        "map "
        "'{}' to null in rename_columns",
        rejected);
  }
}

// For a field that the shape does not read, and that may say what the row is for.
void refuse_verdict(const Shape& shape, const std::string& name, const Json& value) {
  if (name == "loss_mask" && shape.kind == Kind::kTokenIds)
    refuse("its loss_mask is not read; map it to completion_mask, or to null, in rename_columns");
  if (is_in({"weight", "loss_weight"}, name) && truth_of(value) == false)
    refuse("its {0} is 0; if that means something else, map '{0}' to null in rename_columns", name);
  if (!is_in({"label", "labels", "kto_tag"}, name) || shape.kind == Kind::kTokenIds) return;
  if (shape.kind == Kind::kText) {
    refuse(
        "a text with a label is for method: classify; to learn the text "
        "itself, set dataset_text_field");
  }
  if (!is_bad_verdict(value)) return;
  refuse(
      "its {0} marks a bad answer, as for method: kto; if it means something else, "
      "map '{0}' to null in rename_columns",
      name);
}

// Of the methods whose rows have these fields, the likeliest.
std::optional<std::string> method_for(const Names& names) {
  for (const char* method : {"dpo", "kto", "classify", "sft"}) {
    v1::JobSpec spec;
    spec.set_method(method);
    const auto fits = [&](const Shape& shape) {
      return std::ranges::all_of(shape.required, std::bind_front(is_in, names));
    };
    if (std::ranges::any_of(shapes_for(spec), fits)) return method;
  }
  return std::nullopt;
}

}  // namespace

RowForm::RowForm(const v1::JobSpec& spec, Reading reading, bool reads_images, bool has_idle_tower)
    : reading_(reading),
      has_usual_shapes_(std::ranges::count(shapes_for(spec, reading), Kind::kText, &Shape::kind) >
                        0),
      keeps_whole_(spec::method_of(spec) == spec::Method::kGrpo),
      text_field_(plain_name(spec.dataset_text_field())),
      text_is_named_(spec.has_dataset_text_field() && has_usual_shapes_),
      has_idle_tower_(has_idle_tower),
      shapes_(shapes_for(spec, reading)) {
  for (Shape& shape : shapes_) {
    if (reads_images && shape.kind != Kind::kPair && shape.kind != Kind::kTranslation)
      shape.optional.insert(shape.optional.end(), {"image", "images"});
  }
  for (const auto member : {&Shape::required, &Shape::optional}) {
    for (const Shape& shape : shapes_) {
      std::ranges::copy_if(shape.*member, std::back_inserter(known_fields_),
                           [&](const auto& name) { return !is_in(known_fields_, name); });
    }
  }
  Names targets = known_fields_;
  targets.insert(targets.end(), message_fields().begin(), message_fields().end());
  columns_ = parse_renames(spec.rename_columns(), "rename_columns", targets);
  roles_ = parse_renames(spec.rename_roles(), "rename_roles", known_roles());

  // Whoever renames a column means the shape that needs it.
  std::ranges::stable_partition(shapes_, [&](const Shape& shape) {
    return std::ranges::any_of(
        columns_, [&](const auto& rename) { return is_in(shape.required, rename.second.to); });
  });
}

RowForm::Renames RowForm::parse_renames(const std::string& json, const std::string& key,
                                        const Names& known) {
  Renames renames;
  const Json given = json.empty() ? Json::object() : parse_object(json, key);
  for (const auto& [from, value] : given.items()) {
    if (value.is_null() && key == "rename_columns") {
      renames[plain_name(from)];
      continue;
    }
    const std::string to = plain_name(text_of(value, key));
    if (!is_in(known, to)) {
      refuse("{}: '{}' is not one of {}; your name goes first, and Hone's second", key, to,
             fmt::join(known, ", "));
    }
    renames[plain_name(from)].to = to;
  }
  return renames;
}

const std::string* RowForm::find_rename(const std::string& name, bool in_message) const {
  const auto found = columns_.find(name);
  if (found == columns_.end()) return nullptr;
  const bool is_ignored = found->second.to.empty();
  if (!is_ignored && !is_in(in_message ? message_fields() : known_fields_, found->second.to))
    return nullptr;
  found->second.used = true;
  return &found->second.to;
}

// A column gives way to one that is renamed to its name, and is then left without a name.
Names RowForm::names_of(const Names& columns) const {
  Names names;
  Names taken;
  for (const std::string& column : columns) {
    const std::string* to = find_rename(names.emplace_back(plain_name(column)), false);
    if (to && !is_in(taken, *to)) taken.push_back(*to);
  }
  for (std::string& name : names) {
    if (const std::string* to = find_rename(name, false)) {
      name = *to;
    } else if (is_in(taken, name)) {
      name.clear();
    }
  }
  return names;
}

const Shape* RowForm::find_shape(const Names& names, const Names& filled) const {
  const bool needs_answer = reading_ == Reading::kExample;
  const auto found = std::ranges::find_if(shapes_, [&](const Shape& shape) {
    const std::string& first = shape.required.front();
    const std::string& last = shape.required.back();
    return is_in(names, first) && (!needs_answer || is_in(names, last)) &&
           (is_in(filled, first) || is_in(filled, last));
  });
  return found == shapes_.end() ? nullptr : &*found;
}

const Shape* RowForm::shape_of(const Names& columns) const {
  const Names names = names_of(columns);
  return find_shape(names, names);
}

void RowForm::refuse_shape(const Names& columns) const {
  const Names names = names_of(columns);
  if (reading_ != Reading::kExample) {
    const char* wanted = reading_ == Reading::kPrompt ? "prompt" : "text";
    refuse("it has the fields [{}], and no {}; map yours with rename_columns, as in '{}'",
           fmt::join(columns, ", "), wanted,
           Json{{columns.empty() ? "problem" : columns.front(), wanted}}.dump());
  }
  if (!has_usual_shapes_) {
    const Shape& usual = *std::ranges::find(shapes_, shapes_.back().kind, &Shape::kind);
    const Names wanted = usual.required.front() == "input_ids"
                             ? Names{"text", usual.required.back()}
                             : usual.required;
    const std::optional<std::string> other = method_for(names);
    refuse("it has the fields [{}], and this method needs [{}]; {}map yours with rename_columns",
           fmt::join(columns, ", "), fmt::join(wanted, ", "),
           other ? fmt::format("such rows are for method: {}, or else ", *other) : "");
  }
  refuse_preferences(names);
  if (const auto other = method_for(names); other && other != "sft")
    refuse("it has the fields [{}], which are for method: {}", fmt::join(columns, ", "), *other);
  const std::optional<std::string> missing = missing_half(names);
  refuse("it has the fields [{}], and no {}; map yours with rename_columns, as in '{}'",
         fmt::join(columns, ", "), missing.value_or("known shape"),
         advise_renames(columns, names, text_field_).dump());
}

std::optional<std::string> RowForm::missing_half(const Names& names) const {
  for (const Shape& shape : shapes_) {
    // Many texts have a field that says where they are from.
    if (shape.required.front() == "source" || shape.required.back() == "response") continue;
    const bool asks = is_in(names, shape.required.front());
    if (asks != is_in(names, shape.required.back()))
      return asks ? shape.required.back() : shape.required.front();
  }
  return std::nullopt;
}

std::optional<Row> RowForm::read(TypedRow typed) const {
  if (std::ranges::all_of(typed, is_blank, &TypedRow::value_type::second)) return std::nullopt;
  Names columns;
  std::vector<Json*> values;
  for (auto& [column, value] : typed) {
    if (value.is_null()) continue;
    columns.push_back(column);
    values.push_back(&value);
  }
  const Names names = names_of(columns);
  // In a table of several shapes, each row has the others' columns too.
  Names filled;
  for (std::size_t index = 0; index < names.size(); ++index) {
    if (!is_blank(*values[index])) filled.push_back(names[index]);
  }
  Row row{find_shape(names, filled), Json::object(), {}};
  if (!row.shape) row.shape = find_shape(names, names);
  if (!row.shape) refuse_shape(columns);
  if (row.shape->kind == Kind::kText) {
    has_text_ = true;
    if (reading_ == Reading::kExample && missing_half(filled)) has_half_a_shape_ = true;
  }

  for (std::size_t index = 0; keeps_whole_ && index < names.size(); ++index) {
    if (!names[index].empty()) row.whole[columns[index]] = *values[index];
  }
  const bool learns_answer = reading_ == Reading::kExample && has_usual_shapes_;
  if (learns_answer) refuse_preferences(filled);
  bool is_empty = true;
  for (std::size_t index = 0; index < names.size(); ++index) {
    const std::string& name = names[index];
    const bool is_answer = row.shape->required.size() > 1 && name == row.shape->required.back();
    if (reading_ == Reading::kPrompt && is_answer) continue;
    if (!reads(*row.shape, name)) {
      const bool is_meant = row.shape->kind == Kind::kText && text_is_named_;
      if (learns_answer && !is_meant && !is_blank(*values[index]))
        refuse_verdict(*row.shape, name, *values[index]);
      if (has_idle_tower_ && holds_media(name, *values[index]))
        refuse_media("the field " + columns[index]);
      if (!keeps_whole_) row.unused.push_back(columns[index]);
      continue;
    }
    if (row.shape->kind != Kind::kText || !text_is_named_)
      refuse_python_messages(*values[index], name);
    if (row.fields.contains(name)) refuse("two fields stand for {}; keep one", name);
    const bool blank = is_blank(*values[index]);
    is_empty = is_empty && blank;
    // Without its prompt, a pair would be read as two whole texts.
    const bool is_pairs_prompt =
        row.shape->kind == Kind::kPreference && name == "prompt" && values[index]->is_string();
    if (!blank || is_in(row.shape->required, name)) {
      row.fields[name] = std::move(*values[index]);
    } else if (is_pairs_prompt) {
      row.fields[name] = "";
    }
  }
  // Its other fields are meant for an answer, or to be joined with one.
  if (is_empty && reading_ != Reading::kExample)
    refuse("its {} is empty", row.shape->required.front());
  if (is_empty) return std::nullopt;
  return row;
}

Row RowForm::read_one(TypedRow typed) const {
  std::optional<Row> row = read(std::move(typed));
  if (!row) refuse("it is empty");
  return std::move(*row);
}

Row RowForm::text_row(std::string_view text) const {
  if (reading_ != Reading::kExample) return read_one({{text_field_, text}});
  if (!has_usual_shapes_)
    fail(Code::kFailedPrecondition,
         "the lines of a text file have no fields, and so are only for method: sft");
  if (text.starts_with("{\"") && Json::accept(text)) has_json_as_text_ = true;
  return {&*std::ranges::find(shapes_, Kind::kText, &Shape::kind), {{text_field_, text}}, {}};
}

std::string RowForm::name_in_message(std::string_view typed) const {
  static const std::map<std::string, std::string> kAliases = {{"from", "role"},
                                                              {"value", "content"},
                                                              {"reasoning", "reasoning_content"},
                                                              {"thinking", "reasoning_content"},
                                                              {"function_call", "tool_calls"}};
  const std::string name = plain_name(typed);
  if (const std::string* to = find_rename(name, true)) return *to;
  return kAliases.contains(name) ? kAliases.at(name) : name;
}

std::string RowForm::role(std::string_view typed) const {
  static const std::map<std::string, std::string> kAliases = {
      {"human", "user"},       {"gpt", "assistant"},         {"chatgpt", "assistant"},
      {"model", "assistant"},  {"bot", "assistant"},         {"ai", "assistant"},
      {"observation", "tool"}, {"function_response", "tool"}};
  std::string name = plain_name(typed);
  if (const auto found = roles_.find(name); found != roles_.end()) {
    found->second.used = true;
    return found->second.to;
  }
  if (is_in(known_roles(), name)) return name;
  if (kAliases.contains(name)) return kAliases.at(name);
  refuse(
      "the role '{}' is not system, user, assistant or tool; map it with rename_roles, as in '{}'",
      typed, Json{{std::string(typed), "user"}}.dump());
}

void RowForm::refuse_media(std::string_view what) const {
  if (!has_idle_tower_) refuse("this model reads only text, not {}", what);
  refuse("Hone runs this model as text, without its vision tower, so it cannot read {}", what);
}

Names RowForm::notices() const {
  Names notices;
  for (const auto& [key, renames] :
       {std::pair("rename_columns", &columns_), std::pair("rename_roles", &roles_)}) {
    for (const auto& [from, rename] : *renames) {
      if (!rename.used) notices.push_back(fmt::format("{}: no row has '{}'", key, from));
    }
  }
  if (text_is_named_ && !has_text_)
    notices.push_back(fmt::format("dataset_text_field: no row is read from '{}'", text_field_));
  if (!text_is_named_ && has_half_a_shape_) {
    notices.emplace_back(
        "rows with a question or an answer, but not both, are learnt from their field 'text'; map "
        "the other with rename_columns, or set dataset_text_field if that is meant");
  }
  if (has_json_as_text_)
    notices.emplace_back(
        "lines of a text file are JSON, and are learnt as they stand; if they are rows, end its "
        "name in .jsonl");
  return notices;
}

bool is_blank(const Json& value) {
  return value.is_null() ||
         (value.is_string() && stripped(value.get_ref<const std::string&>()).empty());
}

Json unquoted(Json value) {
  if (!value.is_string() || !Json::accept(value.get_ref<const std::string&>())) return value;
  Json parsed = parse_json(value.get_ref<const std::string&>(), "a quoted value");
  return parsed.is_structured() ? parsed : value;
}

std::optional<bool> truth_of(const Json& value) {
  const std::string word = plain_name(value.is_string() ? value.get<std::string>() : value.dump());
  if (word == "true" || word == "1" || word == "1.0") return true;
  if (word == "false" || word == "0" || word == "0.0") return false;
  return std::nullopt;
}

bool is_bad_verdict(const Json& value) {
  const std::string word = plain_name(value.is_string() ? value.get<std::string>() : value.dump());
  return truth_of(value) == false || value == -1 || value == "-1" ||
         is_in({"no", "bad", "wrong", "incorrect", "rejected", "undesirable"}, word);
}

std::string request_of(const Json& fields, const std::string& field) {
  std::string request = text_of(fields[field], field);
  for (const char* passage : {"input", "context"}) {
    if (fields.contains(passage))
      request += (request.empty() ? "" : "\n") + text_of(fields[passage], passage);
  }
  return request;
}

std::vector<std::int64_t> integers(const Json& row, const std::string& field) {
  const Json list = unquoted(row[field]);
  if (!list.is_array() || list.empty() || !std::ranges::all_of(list, &Json::is_number_integer)) {
    refuse("{} must be a list of whole numbers", field);
  }
  return list;
}

std::string text_of(const Json& value, std::string_view field) {
  if (value.is_string()) return value;
  if (value.is_number_integer()) return value.dump();
  refuse("{} must be a string, got {}{}", field, value.type_name(),
         value.is_structured() ? "" : "; put it in quotes");
}

}  // namespace hone::data
