#pragma once

#include <optional>
#include <string>

#include "common/formats/data_format.h"
#include "data/files/records.h"
#include "data/files/table.h"
#include "data/rows/row_form.h"

namespace hone::data {

// A data file of any format. One thread cuts it into records, which any thread may turn into rows.
class RowFile {
 public:
  // The ending of `name` gives the format. `form` must outlive the file. Unless `columns` is empty,
  // no other field is read.
  RowFile(const std::filesystem::path& path, const std::string& name, const v1::JobSpec& spec,
          const RowForm& form, std::vector<std::string> columns = {});

  // What the records' numbers count: `line`, or `row` where lines do not tell rows apart.
  std::string unit() const { return counts_rows_ ? "row" : "line"; }
  // Whether its rows are lines of one text, and keep their line feeds.
  bool is_running_text() const { return is_running_text_; }

  // Returns what kept it from the file's end, as the records before that are still of use.
  std::optional<Error> read(const RecordVisitor& visit) const;
  // Nothing if the record is no row, or an empty one.
  std::optional<Row> row(std::int64_t number, std::string_view record) const;

 private:
  std::optional<Row> read_columns(TypedRow typed) const;

  RecordSource source_;
  const RowForm& form_;
  std::vector<std::string> columns_;
  HoneFraming framing_ = HoneFraming::kJson;
  std::optional<Table> table_;
  bool counts_rows_ = false;
  bool is_running_text_ = false;
};

}  // namespace hone::data
