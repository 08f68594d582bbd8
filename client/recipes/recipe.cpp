#include "client/recipes/recipe.h"

#include <absl/strings/numbers.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "common/spec/foreign_keys.h"
#include "common/spec/keys.h"
#include "data/chat/built_in_templates.h"
#include "data/files/records.h"

namespace hone::client {

Recipe::Recipe(const fs::path& file)
    : file_(file), keys_(spec::read_settings(file, data::read_text)) {}

Recipe Recipe::translate(const fs::path& file) try {
  Recipe recipe(file);
  if (recipe.keys_.contains("base_model")) {
    translate_axolotl(recipe);
  } else if (recipe.keys_.contains("stage") || recipe.keys_.contains("finetuning_type") ||
             recipe.keys_.contains("dataset")) {
    translate_llama_factory(recipe);
  } else {
    refuse(
        "{} has neither Axolotl's base_model nor LLaMA-Factory's stage; a file of Trainer's or "
        "TRL's keys is a job file as it is",
        file.string());
  }
  recipe.carry_over_the_rest();
  for (const auto& [key, names] : recipe.renames_.items()) recipe.set(key, names);
  return recipe;
} catch (const Json::exception& error) {
  refuse("{} is not in the form of a recipe: {}", file.string(), describe(error));
}

Json Recipe::take(const std::string& key, const Json& usual) {
  const Json value = keys_.value(key, Json());
  keys_.erase(key);
  return value.is_null() ? usual : value;
}

double Recipe::take_number(const std::string& key, double usual) {
  const Json value = take(key);
  if (value.is_null()) return usual;
  double number = 0;
  if (!absl::SimpleAtod(value.is_string() ? value.get<std::string>() : value.dump(), &number))
    refuse("{}: {}: expected a number, got {}", file_.string(), key, value.dump());
  return number;
}

void Recipe::assume(const std::string& key, const Json& value) {
  if (keys_[key].is_null()) keys_[key] = value;
}

void Recipe::set(const std::string& key, const Json& value) {
  try {
    if (!value.is_null()) spec::set_key(parsed_, key, value);
  } catch (const Error& error) {
    left_out_.emplace_back(error.what());
  }
  std::ranges::move(std::exchange(parsed_.notices, {}), std::back_inserter(left_out_));
}

void Recipe::leave_out(const std::string& key, const std::string& why) {
  left_out_.push_back(key + ": " + why);
}

void Recipe::drop_starting_with(const std::vector<std::string>& starts) {
  std::vector<std::string> dropped;
  for (const auto& [key, value] : keys_.items()) {
    if (std::ranges::any_of(
            starts, [&key = key](const std::string& start) { return key.starts_with(start); }))
      dropped.push_back(key);
  }
  std::erase_if(dropped, [&](const std::string& key) { return take(key, false) == false; });
  if (!dropped.empty())
    leave_out(fmt::to_string(fmt::join(dropped, ", ")), "the result does not depend on that");
}

void Recipe::rename(const std::string& key, const char* noun, const Json& theirs,
                    const std::string& ours) {
  if (theirs.is_null() || theirs == ours) return;
  const std::string name = theirs;
  Json& taken = renames_[key][name];
  if (!taken.is_null() && taken != ours)
    return leave_out(fmt::format("the {} {}", noun, name),
                     "it cannot be both " + taken.get<std::string>() + " and " + ours);
  taken = ours;
}

void Recipe::rename_column(const Json& theirs, const std::string& ours) {
  rename("rename_columns", "column", theirs, ours);
}

void Recipe::rename_role(const Json& theirs, const std::string& ours) {
  rename("rename_roles", "role", theirs, ours);
}

void Recipe::name_text_column(const std::string& theirs) {
  if (!spec().has_dataset_text_field()) return set("dataset_text_field", theirs);
  rename_column(theirs, spec().dataset_text_field());
}

void Recipe::take_template(const std::string& key) {
  const std::string name = take(key, "tokenizer_default");
  if (data::built_in_templates().contains(name)) return set("chat_template", name);
  if (!name.starts_with("tokenizer_default") && name != "jinja")
    leave_out(key, fmt::format("the model's own chat template is used in place of {}", name));
}

void Recipe::learn_prompts_if(const std::string& key) {
  if (take(key) != true) return;
  set("assistant_only_loss", false);
  set("completion_only_loss", false);
}

void Recipe::carry_over_the_rest() {
  const Json rest = std::exchange(keys_, Json::object());
  for (const auto& [theirs, value] : rest.items()) {
    const std::string key =
        spec::synonyms().contains(theirs) ? spec::synonyms().at(theirs) : theirs;
    const bool is_foreign = std::ranges::any_of(
        spec::foreign_keys(),
        [&](const spec::ForeignKeys& keys) { return std::ranges::count(keys.names, key) > 0; });
    if (spec::find_field(key) || is_foreign) {
      set(key, value);
    } else if (!value.empty() && value != false) {
      leave_out(theirs, "Hone has no such setting");
    }
  }
}

}  // namespace hone::client
