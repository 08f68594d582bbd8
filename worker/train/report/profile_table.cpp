#include "worker/train/report/profile_table.h"

#include <absl/strings/ascii.h>
#include <fmt/format.h>

#include <algorithm>
#include <map>

namespace hone::train {
namespace {

constexpr std::size_t kMostNames = 25;

using Times = std::map<std::string, double>;

// By the words in the names of ATen's operators and of the libraries' kernels. The first kind that
// fits wins.
std::string kind_of(const std::string& name) {
  static const std::vector<std::pair<std::string, std::vector<std::string>>> kKinds = {

      {"attention", {"attention", "flash", "fmha", "sdpa", "cudnn"}},
      {"Hone's kernels", {"hone::kernels"}},
      {"matrix products",
       {"::mm", "addmm", "bmm", "scaled_mm", "_linear_pointwise", "gemm", "nvjet", "cutlass",
        "cublas"}},
      {"copies and casts", {"copy", "memcpy", "memset", "::cat"}}};
  const std::string lower = absl::AsciiStrToLower(name);
  for (const auto& [kind, words] : kKinds) {
    if (std::ranges::any_of(words, [&](const std::string& word) {
          return lower.find(word) != std::string::npos;
        })) {
      return kind;
    }
  }
  return "other operators";
}

Times own_times(std::vector<Activity> activities) {
  std::ranges::sort(activities, {}, [](const Activity& one) {
    return std::tuple(one.lane, one.start, -one.duration);
  });
  Times times;
  std::vector<const Activity*> open;
  for (const Activity& activity : activities) {
    const auto is_over = [&](const Activity& outer) {
      return outer.lane != activity.lane ||
             outer.start + outer.duration < activity.start + activity.duration / 2;
    };
    while (!open.empty() && is_over(*open.back())) open.pop_back();
    if (!open.empty()) times[open.back()->name] -= activity.duration;
    times[activity.name] += activity.duration;
    open.push_back(&activity);
  }
  return times;
}

std::string format_rows(const Times& times, double seconds, std::int64_t steps) {
  std::vector<std::pair<std::string, double>> rows(times.begin(), times.end());
  std::ranges::stable_sort(rows, std::greater(), [](const auto& row) { return row.second; });
  rows.resize(std::min(rows.size(), kMostNames));
  std::string text;
  for (const auto& [name, time] : rows) {
    text += fmt::format("{:10.2f} ms {:5.1f}%  {:.100}\n", 1000 * time / steps,
                        100 * time / seconds, name);
  }
  return text;
}

}  // namespace

ProfileTable tabulate(std::vector<Activity> activities, double seconds, std::int64_t steps) {
  const Times by_name = own_times(std::move(activities));
  Times by_kind;
  double busy = 0;
  for (const auto& [name, time] : by_name) {
    by_kind[kind_of(name)] += time;
    busy += time;
  }
  by_kind["waiting for the host"] = std::max(seconds - busy, 0.0);
  return {format_rows(by_kind, seconds, steps), format_rows(by_name, seconds, steps)};
}

}  // namespace hone::train
