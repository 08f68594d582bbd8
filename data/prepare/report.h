// What a preparation found in a job's rows, and how that is put into words.
#pragma once

#include <string>
#include <vector>

#include "common/base/files.h"
#include "hone/internal/data_report.pb.h"

namespace hone::data {

using internal::DataReport;

// Where things lie in a prepared folder.
inline fs::path tokens_path(const fs::path& prepared, const std::string& key) {
  return prepared / (key + ".tokens");
}
// A JSON object of texts, by the places of their rows: the targets of held-out pairs as they were
// written, or for a job's rewards each RewardRow as the JSON of a list.
inline fs::path references_path(const fs::path& prepared, const std::string& key) {
  return prepared / (key + ".references.json");
}
inline fs::path text_files_path(const fs::path& prepared) { return prepared / "text"; }
inline fs::path report_path(const fs::path& prepared) { return prepared / "data_report.json"; }

// Empty if the folder has none.
DataReport read_report(const fs::path& prepared);
// Whether its tokens are those of a version that did not record their source.
bool is_outdated(const fs::path& prepared);
// Empty if the report has none with this key.
const DataReport::Part& find_part(const DataReport& report, const std::string& key);

// "bad (3), good (12)"; empty if its rows have no classes.
std::string describe_labels(const DataReport::Part& part);

// "lines 3, 7", with the files' names where the part has several.
std::string describe_places(const DataReport::Part& part, const std::vector<std::int64_t>& places);
// One for each fault of each file: "a.jsonl, lines 3, 7 to 120 (115 rows): the reason".
std::vector<std::string> describe_bad_rows(const DataReport& report);
// "messages", or "messages (3), text (2)"
std::string describe_shapes(const DataReport::Part& part);
// "120 from the 40 of a.jsonl, 60 from the 60 of b.jsonl"; empty if it is no mixture.
std::string describe_shares(const DataReport::Part& part);
// About what may not be learnt as the user expects.
std::vector<std::string> warnings_of(const DataReport& report);

}  // namespace hone::data
