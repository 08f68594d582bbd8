#include "common/hub/splits.h"

#include <fnmatch.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <set>

#include "common/base/error.h"
#include "common/base/files.h"
#include "common/base/pattern.h"
#include "common/base/text.h"
#include "common/formats/data_format.h"

namespace hone::hub {
namespace {

using Names = std::vector<std::string>;

// `**` stands for any number of folders, and the other wildcards stay within one name.
bool matches(const fs::path& pattern, const fs::path& name) {
  const Names parts(name.begin(), name.end());
  // Whether the pattern so far matches that many of the parts.
  std::vector<bool> reached(parts.size() + 1);
  reached[0] = true;
  for (const fs::path& step : pattern) {
    std::vector<bool> next(reached.size());
    next[0] = step == "**" && reached[0];
    for (std::size_t count = 1; count < next.size(); ++count) {
      next[count] = step == "**" ? reached[count] || next[count - 1]
                                 : reached[count - 1] &&
                                       ::fnmatch(step.c_str(), parts[count - 1].c_str(), 0) == 0;
    }
    reached = next;
  }
  return reached.back();
}

void add_matches(const fs::path& pattern, const Names& files, Names& split) {
  const std::set<std::string> earlier(split.begin(), split.end());
  for (const std::string& file : files) {
    if (!earlier.contains(file) && matches(pattern, file)) split.push_back(file);
  }
}

// `paths` is a pattern or a list of them.
void add_matches(const YAML::Node& paths, const Names& files, Names& split) {
  for (const std::string& path :
       paths.IsSequence() ? paths.as<Names>() : Names{paths.as<std::string>()}) {
    const fs::path pattern = fs::path(path).lexically_normal();
    const bool is_literal = path.find_first_of("*?[") == std::string::npos;
    if (is_literal && std::ranges::count(files, pattern.string()) == 0) {
      refuse("its {} or data_files names {}, which it does not have", kDatasetCard, path);
    }
    add_matches(pattern, files, split);
  }
}

// In the patterns, {0} is a split's keyword and {1} what may stand beside it.
Splits by_keywords(const Names& files, const Names& patterns) {
  static const std::map<std::string, Names> kKeywords = {
      {"train", {"train", "training"}},
      {"validation", {"validation", "valid", "dev", "val"}},
      {"test", {"test", "testing", "eval", "evaluation"}}};
  Splits splits;
  for (const auto& [split, keywords] : kKeywords) {
    Names found;
    for (const std::string& keyword : keywords) {
      for (const std::string& pattern : patterns) {
        add_matches(fs::path(fmt::format(fmt::runtime(pattern), keyword, "[-._ 0-9]")), files,
                    found);
      }
    }
    if (!found.empty()) splits[split] = found;
  }
  return splits;
}

Splits by_names(const Names& files) {
  static const Pattern kShard(R"(data/\w++(\.\w++)*+-\d{5}-of-\d{5}[^/]*+)", "a shard's name");
  static const Pattern kSaved(R"([^/]++/data-\d{5}-of-\d{5}\.arrow)", "a saved shard's name");
  Splits splits;
  for (const std::string& file : files) {
    if (kSaved.matches(file)) {
      splits[fs::path(file).parent_path()].push_back(file);
    } else if (kShard.matches(file)) {
      splits[fs::path(file.substr(0, file.find('-'))).filename()].push_back(file);
    }
  }
  if (splits.empty())
    splits = by_keywords(
        files, {"**/{0}/**/*", "**/{0}{1}*/**/*", "**/*{1}{0}/**/*", "**/*{1}{0}{1}*/**/*"});
  if (splits.empty()) splits = by_keywords(files, {"**/{0}{1}*", "**/*{1}{0}{1}*"});
  if (splits.empty() && !files.empty()) splits["train"] = files;
  return splits;
}

Splits by_patterns(const Names& files, const YAML::Node& patterns) {
  Splits splits;
  if (patterns.IsSequence() && patterns[0].IsMap()) {
    for (const YAML::Node& entry : patterns)
      add_matches(entry["path"], files, splits[entry["split"].as<std::string>()]);
  } else if (patterns.IsMap()) {
    for (const auto& entry : patterns)
      add_matches(entry.second, files, splits[entry.first.Scalar()]);
  } else {
    add_matches(patterns, files, splits["train"]);
  }
  return splits;
}

// Others are notes, or the same rows again.
void keep_commonest_format(Names& split) {
  using Kind = DataFormat::Kind;
  std::map<std::optional<Kind>, int> counts;
  for (const std::string& name : split) ++counts[format_of(name).kind];
  const Kind commonest = std::ranges::max(
      {Kind::kParquet, Kind::kArrow, Kind::kJson, Kind::kCsv, Kind::kTsv, Kind::kText}, {},
      [&](Kind kind) { return counts[kind]; });
  std::erase_if(split, [&](const std::string& name) {
    return format_of(name).kind.value_or(commonest) != commonest;
  });
}

YAML::Node configs_in(const std::string& card) {
  const std::string text(stripped(card));
  if (!text.starts_with("---")) return {};
  const YAML::Node head = YAML::Load(text.substr(0, text.find("\n---")));
  return head.IsMap() && head["configs"] ? head["configs"] : YAML::Node();
}

// `datasets` gives a config's other keys to the reader of its files, where they change the rows.
void refuse_reader_keys(const YAML::Node& config) {
  static const std::set<std::string> kUnderstood = {
      "config_name", "data_dir", "data_files", "default", "description", "features", "version"};
  for (const auto& entry : config) {
    const std::string& key = entry.first.Scalar();
    const std::string& value = entry.second.Scalar();
    const bool is_found_anyway = (key == "sep" || key == "delimiter") && value.size() == 1 &&
                                 value.find_first_of(",\t;|") == 0;
    const bool is_usual = entry.second.IsNull() || (key == "sample_by" && value == "line");
    if (!kUnderstood.contains(key) && !is_found_anyway && !is_usual)
      refuse(
          "its {} sets '{}' for this config, which Hone does not apply; save the rows with "
          "`datasets`, and give them as train_file",
          kDatasetCard, key);
  }
}

// Without configs in the card, a folder may stand for one.
YAML::Node choose_config(const YAML::Node& configs, const std::string& wanted, const char* key) {
  YAML::Node implied(YAML::NodeType::Map);
  if (!wanted.empty() && wanted != "default") implied["data_dir"] = wanted;
  if (configs.size() == 0) return implied;

  Names names;
  for (const YAML::Node& config : configs) {
    const std::string& name = names.emplace_back(config["config_name"].as<std::string>("default"));
    const bool is_default =
        name == "default" || config["default"].as<bool>(false) || configs.size() == 1;
    if (wanted.empty() ? is_default : name == wanted) return config;
  }
  refuse("{}; set {} to one of {}",
         wanted.empty() ? "it has several configs" : fmt::format("it has no config '{}'", wanted),
         key, fmt::join(names, ", "));
}

}  // namespace

Splits find_splits(const Names& files, const std::string& card, const spec::Source& source) try {
  const std::string& config = source.config;
  YAML::Node chosen(YAML::NodeType::Map);
  if (!source.data_dir.empty()) chosen["data_dir"] = source.data_dir;
  if (!source.data_files.is_null()) chosen["data_files"] = YAML::Load(source.data_files.dump());
  if (chosen.size() == 0)
    chosen.reset(
        choose_config(configs_in(card), config,
                      source.key == spec::kDatasetKey ? "dataset_config_name" : "its name"));
  refuse_reader_keys(chosen);
  const fs::path folder = fs::path(chosen["data_dir"].as<std::string>(".")).lexically_normal();
  // A pattern may match files that Hone cannot read, which must not go missing in silence.
  const bool has_patterns = chosen["data_files"].IsDefined();
  Names within;
  for (const std::string& file : files) {
    const std::string name = fs::path(file).lexically_relative(folder);
    if (!name.starts_with('.') && name != kDatasetCard) within.push_back(name);
  }
  const Names rows = rows_among(within);
  const std::set<std::string> has_rows(rows.begin(), rows.end());
  std::erase_if(within, [&](const std::string& name) {
    return !has_rows.contains(name) && (!has_patterns || format_of(name).kind);
  });

  Splits splits = has_patterns ? by_patterns(within, chosen["data_files"]) : by_names(within);
  std::erase_if(splits, [](const auto& split) { return split.second.empty(); });
  for (auto& [split, names] : splits) {
    keep_commonest_format(names);
    for (std::string& name : names) name = (folder / name).lexically_normal();
  }
  if (splits.empty()) {
    refuse("it has no files of {}{}; a loading script never runs", kDataFormats,
           config.empty() ? "" : fmt::format(", for the config '{}'", config));
  }
  return splits;
} catch (const YAML::Exception& error) {
  refuse("the configs in its {} cannot be read: {}", kDatasetCard, error.msg);
}

}  // namespace hone::hub
