// What the name of a data file says of its content.
#pragma once

#include <optional>
#include <string>

namespace hone {

struct DataFormat {
  enum class Kind { kJson, kCsv, kTsv, kText, kParquet };

  // Nothing if the ending is not one of Hone's.
  std::optional<Kind> kind;

  // In lower case and with its dot; under `.gz`, the one before.
  std::string ending;
};

DataFormat format_of(const std::string& name);

// Whether a file with this path within a folder counts among its rows, and is not hidden or a
// description of them.
bool holds_rows(const std::string& name);

inline constexpr const char* kDataFormats =
    "JSON Lines, JSON, CSV, TSV, Parquet or text, also in gzip";
// The file in which a data set lists its configs and splits.
inline constexpr const char* kDatasetCard = "README.md";

}  // namespace hone
