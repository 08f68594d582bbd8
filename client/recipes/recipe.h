// A recipe of Axolotl or LLaMA-Factory, as a job of Hone's.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/files.h"
#include "common/base/json.h"
#include "common/spec/parse.h"

namespace hone::client {

// The keys of a recipe, while they are carried over one by one. Null counts as unset.
class Recipe {
 public:
  // Refuses a file that is neither's, and a recipe for a method that Hone lacks.
  static Recipe translate(const fs::path& file);

  const v1::JobSpec& spec() const { return parsed_.spec; }
  // "KEY: why", for each that was not carried over.
  const std::vector<std::string>& left_out() const { return left_out_; }

  // The rest are for the translators.
  const fs::path& file() const { return file_; }
  // Gives a key's value once.
  Json take(const std::string& key, const Json& usual = nullptr);
  // Also one in quotes.
  double take_number(const std::string& key, double usual);
  // Adds a key of the recipe's own that it lacks.
  void assume(const std::string& key, const Json& value);
  // Sets a key of Hone's, unless the value is null or Hone refuses it.
  void set(const std::string& key, const Json& value);
  void leave_out(const std::string& key, const std::string& why);
  // Any key that starts so only chooses how fast the other program runs, or what it shows.
  void drop_starting_with(const std::vector<std::string>& starts);
  // All of a job's data sets share these three.
  void rename_column(const Json& theirs, const std::string& ours);
  void rename_role(const Json& theirs, const std::string& ours);
  void name_text_column(const std::string& theirs);
  void take_template(const std::string& key);
  void learn_prompts_if(const std::string& key);

 private:
  explicit Recipe(const fs::path& file);
  void carry_over_the_rest();
  void rename(const std::string& key, const char* noun, const Json& theirs,
              const std::string& ours);

  fs::path file_;
  Json keys_;
  // By the key that takes them.
  Json renames_ = Json::object();
  spec::Parsed parsed_;
  std::vector<std::string> left_out_;
};

void translate_axolotl(Recipe& recipe);
void translate_llama_factory(Recipe& recipe);

}  // namespace hone::client
