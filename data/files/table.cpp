#include "data/files/table.h"

#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <algorithm>

#include "common/base/text.h"

namespace hone::data {
namespace {

using Cells = std::vector<std::string>;

// The header is among so many rows that are not empty.
constexpr std::size_t kSampleRows = 50;

Cells split(std::string_view text, char separator) {
  return absl::StrSplit(std::string(text), separator);
}

Cells cells_of(std::string_view record) {
  return split(record.substr(record.find('\0') + 1), '\0');
}

Cells filled(Cells cells) {
  std::erase_if(cells, [](const std::string& cell) { return stripped(cell).empty(); });
  return cells;
}

std::string column_name(const std::string& cell) {
  return plain_name(absl::StrReplaceAll(cell, {{"\ufeff", ""}}));
}

bool has_space_after_each(const Cells& cells) {
  return !cells.front().starts_with(' ') &&
         std::all_of(cells.begin() + 1, cells.end(),
                     [](const std::string& cell) { return cell.empty() || cell.starts_with(' '); });
}

struct Candidate {
  std::int64_t line;
  char separator;
  Cells cells;
  bool is_spaced;
  // The line of the next row that is not empty.
  std::int64_t next_line = 0;
};

// By line, and on one line the widest first.
std::vector<Candidate> sample(const RecordSource& source, char usual) {
  std::vector<Candidate> rows;
  for (const char separator : {usual, usual == ',' ? '\t' : ',', ';', '|'}) {
    const std::size_t first = rows.size();
    source.read(
        HoneFraming::kTable,
        [&](std::int64_t line, std::string_view record) {
          Cells cells = cells_of(record);
          if (filled(cells).empty()) return true;
          const bool is_spaced = filled(cells).size() > 1 && has_space_after_each(cells);
          for (std::string& cell : cells) {
            if (is_spaced) cell = absl::StrReplaceAll(std::string(stripped(cell)), {{"\"", ""}});
          }
          if (rows.size() > first) rows.back().next_line = line;
          rows.push_back({line, separator, std::move(cells), is_spaced});
          return rows.size() - first < kSampleRows;
        },
        separator);
  }
  std::ranges::stable_sort(
      rows, {}, [](const Candidate& row) { return std::pair(row.line, -std::ssize(row.cells)); });
  return rows;
}

[[noreturn]] void refuse_header(const RecordSource& source, const std::vector<Candidate>& rows,
                                const RowForm& form) {
  const auto has_columns = [](const Candidate& row) { return filled(row.cells).size() > 1; };
  auto header = std::ranges::find_if(rows, has_columns);
  if (header == rows.end()) header = rows.begin();
  try {
    if (find_undecoded(header->line, fmt::to_string(fmt::join(header->cells, ""))))
      refuse_undecoded(source.encoding);
    form.refuse_shape(filled(header->cells));
  } catch (const Error& error) {
    refuse("{}, line {}: {}", source.name, header->line, error.what());
  }
}

std::string in_quotes(const std::string& cell) {
  return '"' + absl::StrReplaceAll(cell, {{"\"", "\"\""}}) + '"';
}

bool is_well_quoted(std::string_view raw, const Cells& cells) {
  for (const std::string& cell : cells) {
    const std::string written = raw.starts_with('"') ? in_quotes(cell) : cell;
    if (!raw.starts_with(written)) return false;
    raw.remove_prefix(std::min(raw.size(), written.size() + 1));
  }
  return true;
}

// Many files with tabs quote nothing. There, two stray quotes make one cell of the rows between
// them.
bool is_several_rows(std::string_view raw, std::size_t width) {
  const Cells lines = split(raw, '\n');
  return width > 1 && lines.size() > 2 && std::ranges::all_of(lines, [&](const std::string& line) {
           return filled(split(line, '\t')).size() == width;
         });
}

// The library drops quotes that do not enclose their cell, as in `"No," she said`, and lets one
// that never closes swallow the rows after it.
Cells cells_as_typed(std::string_view record, char separator) {
  std::string_view raw = record.substr(0, record.find('\0'));
  if (raw.ends_with('\n')) raw.remove_suffix(1);
  Cells cells = cells_of(record);
  if (is_well_quoted(raw, cells) && !is_several_rows(raw, cells.size())) return cells;

  const Cells typed = split(raw, separator);
  const auto stays_open = [](const std::string& cell) {
    return cell.starts_with('"') && std::ranges::count(cell, '"') % 2 != 0;
  };
  if (typed.size() != cells.size() || raw.find('\n') != std::string_view::npos ||
      std::ranges::any_of(typed, stays_open)) {
    refuse(
        "a cell opens with a quote and does not end with one; put it in quotes, and double those "
        "within");
  }
  for (std::size_t index = 0; index < cells.size(); ++index) {
    if (typed[index] != in_quotes(cells[index])) cells[index] = typed[index];
  }
  return cells;
}

}  // namespace

Table::Table(const RecordSource& source, char usual, const RowForm& form) {
  const std::vector<Candidate> rows = sample(source, usual);
  if (rows.empty()) return;
  const Candidate* header = nullptr;
  std::size_t needed = 0;
  for (const Candidate& row : rows) {
    // A title may name a column too. It gives way to a row that names more, or to a wider next row.
    const bool follows_title = header && filled(header->cells).size() == 1 &&
                               filled(row.cells).size() > 1 && row.line == header->next_line;
    const Shape* shape = form.shape_of(row.cells);
    if (!shape || (header && !follows_title && shape->required.size() <= needed)) continue;
    header = &row;
    needed = shape->required.size();
  }
  if (!header) refuse_header(source, rows, form);
  separator_ = header->cells.size() > 1 ? header->separator : '\0';
  header_line_ = header->line;
  header_ = header->cells;
  is_spaced_ = header->is_spaced;
  while (stripped(header_.back()).empty()) header_.pop_back();
}

TypedRow Table::row(std::int64_t line, std::string_view record) const {
  TypedRow row;
  if (line <= header_line_) return row;
  const Cells cells = cells_as_typed(record, separator_);
  // Files that were joined repeat their header.
  if (std::ranges::equal(filled(cells), filled(header_), {}, column_name, column_name)) return row;
  for (std::size_t index = 0; index < cells.size(); ++index) {
    const bool is_empty = stripped(cells[index]).empty();
    if (index >= header_.size() && !is_empty) {
      refuse(
          "it has {} cells, and the header has {}; put a cell that holds the separator in quotes",
          cells.size(), header_.size());
    }
    if (index < header_.size() && !(is_empty && stripped(header_[index]).empty()))
      row.emplace_back(header_[index], cells[index]);
  }
  return row;
}

}  // namespace hone::data
