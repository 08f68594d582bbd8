// Runs a device's self-test afresh, and prints it as Markdown that can go into a bug report.
#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include "client/cli/commands.h"
#include "client/cli/present.h"
#include "common/base/text.h"
#include "common/tasks/self_test.h"

namespace hone::cli {
namespace {

void print_verdict(const v1::Device& device, const Verdict& verdict) {
  fmt::print("- Device: {}, {}\n", device.id(), verdict.card());
  if (!verdict.driver().empty()) fmt::print("- Runtime: {}\n", verdict.driver());
  fmt::print("- Hone: {}\n\n", verdict.build());

  const auto print_row = [](const auto&... cells) {
    fmt::print("| {:19} | {:13} | {:>7} | {:>7} | {:>8} | {:>8} | {:>8} |\n", cells...);
  };
  const auto milliseconds = [](double seconds) {
    return seconds > 0 ? fmt::format("{:.3f}", 1000 * seconds) : "";
  };
  print_row("Operation", "Result", "Error", "Allowed", "ms", "Twin ms", "Rival ms");
  print_row("---", "---", "--:", "--:", "--:", "--:", "--:");
  for (const Verdict::Check& check : verdict.checks()) {
    const auto figure = [&](double value) {
      return check.tolerance() > 0 ? fmt::format("{:.1e}", value) : "";
    };
    const std::string outcome =
        absl::AsciiStrToLower(Verdict::Check::Outcome_Name(check.outcome()));
    print_row(check.name(), absl::StrReplaceAll(outcome, {{"_", " "}}), figure(check.error()),
              figure(check.tolerance()), milliseconds(check.seconds()),
              milliseconds(check.twin_seconds()), milliseconds(check.rival_seconds()));
  }
  fmt::print("\n");
  for (const Verdict::Check& check : verdict.checks()) {
    if (!has_passed(check))
      fmt::print("- {}: {}\n", check.name(), without_controls(check.detail()));
  }
}

}  // namespace

void doctor_device(const Options& options) {
  const LocalDevice device = find_devices({options.device}).front();
  const Verdict verdict = run_self_test(device, kSecondsForACheck, options.stop);
  if (options.json) {
    print_json(to_json(verdict));
  } else {
    print_verdict(device.offered, verdict);
  }
  std::fflush(stdout);
  if (const auto reason = why_unusable(verdict))
    fail(Code::kFailedPrecondition, "no job can run on {}, as {}", device.offered.id(), *reason);
  if (const auto failed = std::ranges::count_if(verdict.checks(), std::not_fn(has_passed)))
    fail(Code::kFailedPrecondition, "{} failed; jobs on {} use plain twins instead",
         counted(failed, "operation"), device.offered.id());
}

}  // namespace hone::cli
