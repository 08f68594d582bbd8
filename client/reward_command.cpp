#include "client/reward_command.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <cmath>
#include <csignal>

#include "common/base/jobs.h"
#include "common/base/json.h"
#include "common/base/process.h"
#include "common/base/stop.h"
#include "common/base/stopwatch.h"
#include "common/base/text.h"

namespace hone::client {
namespace {

// A number a line needs far less.
constexpr std::uintmax_t kMostOutputBytes = 64 << 20;

// As in TRL, a chat gets a list of messages.
std::string lines_of(const v1::Rollouts& rollouts) {
  std::string lines;
  for (const v1::Rollouts::Group& group : rollouts.groups()) {
    Json row = parse_object(group.row(), group.place());
    for (const v1::Rollouts::Answer& answer : group.answers()) {
      row["completion"] = row["prompt"].is_array()
                              ? Json::array({{{"role", "assistant"}, {"content", answer.text()}}})
                              : Json(answer.text());
      row["completion_ids"] = std::vector(answer.token_ids().begin(), answer.token_ids().end());
      // In ASCII, so that no locale and no idea of a line's end matters to the program.
      lines += row.dump(-1, ' ', true) + "\n";
    }
  }
  return lines;
}

// Returns what went wrong; empty if nothing did.
std::string run_shell(const std::string& command, const fs::path& input, const fs::path& output,
                      double seconds, const std::stop_token& stop) {
  // What it has printed before it hangs or crashes tells the row, so Python must not hold that
  // back.
  Process shell("/usr/bin/env", {"--default-signal=TERM", "PYTHONUNBUFFERED=1", "/bin/sh", "-c",
                                 R"(exec /bin/sh -c "$0" <"$1" >"$2")", command, input, output});
  const absl::Cleanup end_its_children = [&] {
    if (shell.running()) ::kill(-shell.id(), SIGKILL);
  };
  for (const Stopwatch watch; shell.running(); sleep_for(std::chrono::milliseconds(1), stop)) {
    throw_if_stopped(stop);
    if (watch.seconds() > seconds)
      return fmt::format("took more than {:g} s (reward_timeout_seconds)", seconds);
    if (fs::file_size(output) > kMostOutputBytes) return "printed without end";
  }
  const std::string end = shell.wait();
  return end == "exited with status 0" ? "" : end;
}

}  // namespace

v1::Scores run_reward_command(const std::string& command, const v1::Rollouts& rollouts,
                              double seconds, const std::stop_token& stop) {
  const TemporaryFolder folder;
  const fs::path input = folder.path() / "answers.jsonl";
  const fs::path output = folder.path() / "scores";
  write_file(input, lines_of(rollouts));
  write_file(output, "");
  const std::string fault = run_shell(command, input, output, seconds, stop);

  const std::vector<std::string> places = places_of_answers(rollouts);
  const std::vector<std::string> lines =
      absl::StrSplit(read_file(output), '\n', absl::SkipWhitespace());
  v1::Scores scores;
  v1::Scores::Column& column = *scores.add_columns();
  for (std::size_t at = 0; at < std::min(lines.size(), places.size()); ++at) {
    double value = 0;
    if (!absl::SimpleAtod(lines[at], &value) || !std::isfinite(value))
      refuse("reward_command printed '{:.80}' for an answer to {}, and that is not a finite number",
             without_controls(as_valid_utf8(lines[at])), places[at]);
    column.add_values(value);
  }
  const std::string printed = fmt::format("{} for {}", counted(std::ssize(lines), "line"),
                                          counted(std::ssize(places), "answer"));
  if (fault.empty() && lines.size() == places.size()) return scores;
  refuse("reward_command {}{}; {}", fault.empty() ? "printed " : fault + ", after ", printed,
         lines.size() < places.size() ? "the first without a score is to " + places[lines.size()]
                                      : "they are to " + describe_rows(rollouts));
}

}  // namespace hone::client
