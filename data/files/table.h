#pragma once

#include <string>
#include <vector>

#include "data/files/records.h"
#include "data/rows/row_form.h"

namespace hone::data {

// How a CSV or TSV file is laid out: the separator and the header row that give a known shape.
class Table {
 public:
  // `usual` is the separator that the file's name suggests.
  Table(const RecordSource& source, char usual, const RowForm& form);

  // 0 for a single column.
  char separator() const { return separator_; }
  // Whether the header has a space after each separator, which then belongs to no cell.
  bool has_spaced_header() const { return is_spaced_; }
  // No cells for a title or a header.
  TypedRow row(std::int64_t line, std::string_view record) const;

 private:
  char separator_ = 0;
  bool is_spaced_ = false;
  std::int64_t header_line_ = 0;
  std::vector<std::string> header_;
};

}  // namespace hone::data
