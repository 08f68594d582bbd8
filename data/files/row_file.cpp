#include "data/files/row_file.h"

#include <set>

#include "common/base/text.h"

namespace hone::data {
namespace {

// Any other name is taken for JSON Lines.
bool is_foreign(const std::string& ending) {
  static const std::set<std::string> kEndings = {".7z",  ".bz2",  ".doc", ".docx", ".numbers",
                                                 ".ods", ".pdf",  ".pkl", ".tar",  ".tgz",
                                                 ".xls", ".xlsx", ".xz",  ".zip",  ".zst"};
  return kEndings.contains(ending);
}

bool has_rows_on_one_line(const RecordSource& source) {
  std::vector<std::int64_t> lines;
  source.read(HoneFraming::kJson, [&](std::int64_t line, std::string_view record) {
    lines.push_back(line);
    return lines.size() < 2 && !find_undecoded(line, record);
  });
  return lines.size() == 2 && lines[0] == lines[1];
}

}  // namespace

RowFile::RowFile(const std::filesystem::path& path, const std::string& name,
                 const v1::JobSpec& spec, const RowForm& form, std::vector<std::string> columns)
    : source_{path, name, spec.encoding()}, form_(form), columns_(std::move(columns)) {
  const DataFormat format = format_of(name);
  if (is_foreign(format.ending))
    refuse("{}: Hone does not read {} files; save it as {}", name, format.ending, kDataFormats);

  switch (format.kind.value_or(DataFormat::Kind::kJson)) {
    case DataFormat::Kind::kJson:
      counts_rows_ = has_rows_on_one_line(source_);
      break;
    case DataFormat::Kind::kCsv:
    case DataFormat::Kind::kTsv:
      framing_ = HoneFraming::kTable;
      table_.emplace(source_, format.kind == DataFormat::Kind::kCsv ? ',' : '\t', form);
      source_.skips_spaces = table_->has_spaced_header();
      break;
    case DataFormat::Kind::kText:
      framing_ = HoneFraming::kLines;
      is_running_text_ = spec.keep_linebreaks();
      break;
    case DataFormat::Kind::kParquet:
    case DataFormat::Kind::kArrow:
      framing_ =
          format.kind == DataFormat::Kind::kArrow ? HoneFraming::kArrow : HoneFraming::kParquet;
      counts_rows_ = true;
      break;
  }
}

std::optional<Error> RowFile::read(const RecordVisitor& visit) const try {
  std::int64_t count = 0;
  source_.read(
      framing_,
      [&](std::int64_t line, std::string_view record) {
        return visit(counts_rows_ ? ++count : find_undecoded(line, record).value_or(line), record);
      },
      table_ ? table_->separator() : '\0');
  return std::nullopt;
} catch (const Error& error) {
  if (error.code() != Code::kInvalidArgument) throw;
  return error;
}

std::optional<Row> RowFile::row(std::int64_t number, std::string_view record) const {
  if (find_undecoded(number, record)) refuse_undecoded(source_.encoding);
  if (table_) return read_columns(table_->row(number, record));
  if (is_running_text_) return form_.text_row(record);
  if (record.ends_with('\n')) record.remove_suffix(1);
  if (stripped(record).empty()) return std::nullopt;
  if (framing_ == HoneFraming::kLines) return form_.text_row(record);

  Json json = parse_object(record, "");
  return read_columns(std::move(json.get_ref<TypedRow&>()));
}

std::optional<Row> RowFile::read_columns(TypedRow typed) const {
  if (columns_.empty()) return form_.read(std::move(typed));
  TypedRow kept;
  for (auto& [name, value] : typed) {
    if (std::ranges::count(columns_, name) > 0) kept.emplace(name, std::move(value));
  }
  if (kept.empty() && form_.read(typed))
    refuse("it has none of the columns {}", fmt::join(columns_, ", "));
  return form_.read(std::move(kept));
}

}  // namespace hone::data
