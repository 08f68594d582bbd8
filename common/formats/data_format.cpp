#include "common/formats/data_format.h"

#include <absl/strings/ascii.h>

#include <filesystem>
#include <map>
#include <regex>
#include <set>

namespace hone {
namespace {

const std::map<std::string, DataFormat::Kind>& kinds_by_ending() {
  using enum DataFormat::Kind;
  static const std::map<std::string, DataFormat::Kind> kKinds = {
      {".json", kJson},   {".jsonl", kJson},   {".ndjson", kJson}, {".csv", kCsv},
      {".tsv", kTsv},     {".txt", kText},     {".text", kText},   {".parquet", kParquet},
      {".arrow", kArrow}, {".feather", kArrow}};
  return kKinds;
}

}  // namespace

DataFormat format_of(const std::string& name) {
  const std::filesystem::path path = absl::AsciiStrToLower(name);
  DataFormat format;
  format.ending = (path.extension() == ".gz" ? path.stem() : path).extension();
  if (kinds_by_ending().contains(format.ending)) format.kind = kinds_by_ending().at(format.ending);
  return format;
}

std::vector<std::string> data_endings() {
  std::vector<std::string> endings;
  for (const auto& [ending, kind] : kinds_by_ending()) endings.push_back(ending);
  return endings;
}

std::vector<std::string> rows_among(const std::vector<std::string>& names) {
  static const std::regex kBeside(kBesideRows, std::regex::icase);
  static const std::regex kUnreadable(kUnreadableRows, std::regex::icase);
  const std::set<std::string> all(names.begin(), names.end());
  std::vector<std::string> rows;
  for (const std::string& name : names) {
    std::filesystem::path path = name;
    const bool is_state =
        path.filename() == kSavedState && all.contains(path.replace_filename(kSavedInfo));
    if ((format_of(name).kind || std::regex_search(name, kUnreadable)) && !is_state &&
        !std::regex_search(name, kBeside))
      rows.push_back(name);
  }
  return rows;
}

}  // namespace hone
