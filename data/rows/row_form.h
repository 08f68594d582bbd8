// Which shape a row has, and how a user's names become that shape's.
#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/base/json.h"
#include "data/rows/shapes.h"

namespace hone::data {

struct Row {
  const Shape* shape;
  // Those that the shape reads, under Hone's names, and none of them null.
  Json fields;
  // The others, as typed.
  std::vector<std::string> unused;
  // For a job's rewards: all of them, as typed. Null for other jobs.
  Json whole;
  // Of its file, if it has one. The paths of its images are that file's.
  std::string_view file_sha256;
};

// A row's fields as a file has them, where a name may come twice.
using TypedRow = Json::object_t;

// Safe to share between threads. It must outlive its rows.
class RowForm {
 public:
  // A model that `has_idle_tower` could see images, but runs as text. Rows that have any are
  // refused, where another text model ignores that field.
  RowForm(const v1::JobSpec& spec, Reading reading, bool reads_images, bool has_idle_tower = false);

  Reading reading() const { return reading_; }

  // Nothing for an empty row. Refuses one of no known shape.
  std::optional<Row> read(TypedRow typed) const;
  // The same for a row that must be there.
  Row read_one(TypedRow typed) const;
  Row text_row(std::string_view text) const;

  // Null if these columns give no shape.
  const Shape* shape_of(const std::vector<std::string>& columns) const;
  [[noreturn]] void refuse_shape(const std::vector<std::string>& columns) const;

  std::string name_in_message(std::string_view typed) const;
  // Refuses a role that is not known.
  std::string role(std::string_view typed) const;

  // `what` is something of a row that is not text.
  [[noreturn]] void refuse_media(std::string_view what) const;

  // About keys that no row has needed so far, and rows that may not be meant as they were read.
  std::vector<std::string> notices() const;

 private:
  struct Rename {
    // Empty for a field that is to be ignored.
    std::string to;
    mutable std::atomic<bool> used = false;
  };
  using Renames = std::map<std::string, Rename>;

  static Renames parse_renames(const std::string& json, const std::string& key,
                               const std::vector<std::string>& known);
  const std::string* find_rename(const std::string& name, bool in_message) const;
  std::vector<std::string> names_of(const std::vector<std::string>& columns) const;
  const Shape* find_shape(const std::vector<std::string>& names,
                          const std::vector<std::string>& filled) const;
  std::optional<std::string> missing_half(const std::vector<std::string>& names) const;

  Reading reading_;
  // Whether its shapes are those of supervised tuning.
  bool has_usual_shapes_;
  bool keeps_whole_;
  std::string text_field_;
  bool text_is_named_;
  bool has_idle_tower_;
  // The first that a row fits is its shape.
  std::vector<Shape> shapes_;
  std::vector<std::string> known_fields_;
  Renames columns_;
  Renames roles_;
  mutable std::atomic<bool> has_text_ = false;
  mutable std::atomic<bool> has_half_a_shape_ = false;
  mutable std::atomic<bool> has_json_as_text_ = false;
};

// Null, or a string of nothing but white space.
bool is_blank(const Json& value);
// Many files hold nested JSON as a string. Other values pass through.
Json unquoted(Json value);
// True, false, 1 or 0, also as a cell spells it; nothing for any other value.
std::optional<bool> truth_of(const Json& value);
// Whether a label says that its answer is a bad one.
bool is_bad_verdict(const Json& value);
// The text of a field that asks, and on new lines any `input` and `context` of the row.
std::string request_of(const Json& fields, const std::string& field);
// Refuses a field that is not a list of some whole numbers.
std::vector<std::int64_t> integers(const Json& row, const std::string& field);
// A string as it is, or the digits of a whole number.
std::string text_of(const Json& value, std::string_view field);

}  // namespace hone::data
