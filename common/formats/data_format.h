// What the name of a data file says of its content.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace hone {

struct DataFormat {
  enum class Kind { kJson, kCsv, kTsv, kText, kParquet, kArrow };

  // Nothing if the ending is not one of Hone's.
  std::optional<Kind> kind;

  // In lower case and with its dot; under `.gz`, the one before.
  std::string ending;
};

DataFormat format_of(const std::string& name);
// Those that have a kind.
std::vector<std::string> data_endings();

// Of the paths within a folder, those that count among its rows, and are neither hidden nor a
// description of them.
std::vector<std::string> rows_among(const std::vector<std::string>& names);

// These decide it, with the endings. Both are searched for in any case of the letters. Files of
// the second kind are refused later, which is better than leaving them out.
inline constexpr const char* kBesideRows =
    R"((^|/)(\.|__|~\$|((readme|license|requirements)\.txt|(config|dataset_(infos?|dict))\.json|cache-[0-9a-f_o]+\.arrow)$))";
inline constexpr const char* kUnreadableRows = R"(\.(jsonl?|csv|tsv|txt)\.(zst|bz2|xz)$)";
// What `save_to_disk` writes beside a split's rows, and above several splits. The first is passed
// over only beside the second.
inline constexpr const char* kSavedState = "state.json";
inline constexpr const char* kSavedInfo = "dataset_info.json";
inline constexpr const char* kSavedSplits = "dataset_dict.json";

inline constexpr const char* kDataFormats =
    "JSON Lines, JSON, CSV, TSV, Parquet, Arrow or text, also in gzip";
// The file in which a data set lists its configs and splits.
inline constexpr const char* kDatasetCard = "README.md";

}  // namespace hone
