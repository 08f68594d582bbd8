#include "client/cli/present.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <fmt/chrono.h>

#include <map>

#include "client/client.h"
#include "common/base/text.h"

namespace hone::cli {

Json job_to_json(const v1::Job& job) {
  Json json = {{"id", client::short_name(job.name())},
               {"total_steps", job.summary().total_steps()}};
  json.update(to_json(job));
  return json;
}

std::string format_time(const google::protobuf::Timestamp& time) {
  const std::time_t seconds = time.seconds();
  std::tm local{};
  ::localtime_r(&seconds, &local);
  return fmt::format("{:%Y-%m-%d %H:%M:%S}", local);
}

std::string describe(v1::Interruption::Cause cause) {
  return absl::StrReplaceAll(absl::AsciiStrToLower(v1::Interruption::Cause_Name(cause)),
                             {{"_", " "}});
}

void print_table(Table rows) {
  for (auto& row : rows) {
    for (std::string& cell : row) cell = without_controls(cell);
  }
  std::map<std::size_t, std::size_t> widths;
  for (const auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) line += fmt::format("{:{}}  ", row[i], widths[i]);
    absl::StripTrailingAsciiWhitespace(&line);
    fmt::print("{}\n", line);
  }
}

void print_json(const Json& json) {
  fmt::print("{}\n", without_controls(json.dump(-1, ' ', false, Json::error_handler_t::replace)));
}

}  // namespace hone::cli
