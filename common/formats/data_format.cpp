#include "common/formats/data_format.h"

#include <absl/strings/ascii.h>

#include <filesystem>
#include <map>
#include <regex>

namespace hone {

DataFormat format_of(const std::string& name) {
  using Kind = DataFormat::Kind;
  static const std::map<std::string, Kind> kKinds = {
      {".json", Kind::kJson}, {".jsonl", Kind::kJson},     {".ndjson", Kind::kJson},
      {".csv", Kind::kCsv},   {".tsv", Kind::kTsv},        {".txt", Kind::kText},
      {".text", Kind::kText}, {".parquet", Kind::kParquet}};
  const std::filesystem::path path = absl::AsciiStrToLower(name);
  DataFormat format;
  format.ending = (path.extension() == ".gz" ? path.stem() : path).extension();
  if (kKinds.contains(format.ending)) format.kind = kKinds.at(format.ending);
  return format;
}

bool holds_rows(const std::string& name) {
  static const std::regex kBesideRows(
      R"((^|/)(\.|__|~\$|((readme|license|requirements)\.txt|(config|dataset_(infos?|dict))\.json)$))",
      std::regex::icase);
  // These are refused later, which is better than leaving them out.
  static const std::regex kUnreadableRows(R"(\.(arrow|(jsonl?|csv|tsv|txt)\.(zst|bz2|xz))$)",
                                          std::regex::icase);
  return (format_of(name).kind || std::regex_search(name, kUnreadableRows)) &&
         !std::regex_search(name, kBesideRows);
}

}  // namespace hone
