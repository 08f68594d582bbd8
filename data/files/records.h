// Files cut into records and decoded, which is the libraries' work.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "data/bridge/bridge.h"

namespace hone::data {

// Takes a record and the line where it begins, and says whether to go on.
using RecordVisitor = std::function<bool(std::int64_t line, std::string_view record)>;

struct RecordSource {
  std::filesystem::path path;
  // For messages.
  std::string name = path;
  std::string encoding = "utf-8";
  bool skips_spaces = false;

  // bridge.h describes the records.
  void read(HoneFraming framing, const RecordVisitor& visit, char separator = 0) const;
};

// The line of the record's first bytes that did not decode, if it has any.
std::optional<std::int64_t> find_undecoded(std::int64_t line, std::string_view record);
[[noreturn]] void refuse_undecoded(const std::string& encoding);

// The whole of a text file, in UTF-8 with line feeds.
std::string read_text(const std::filesystem::path& file);

// Visits the lines that are not blank, without the spaces at their end.
void for_each_line(const std::filesystem::path& file, const RecordVisitor& visit);

}  // namespace hone::data
