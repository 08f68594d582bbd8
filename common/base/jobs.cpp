#include "common/base/jobs.h"

#include <google/protobuf/util/time_util.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <optional>
#include <set>

#include "common/base/error.h"
#include "common/base/files.h"
#include "common/base/hash.h"
#include "common/base/text.h"

namespace hone {

bool is_final(v1::Job::State state) {
  return state == v1::Job::SUCCEEDED || state == v1::Job::FAILED || state == v1::Job::CANCELLED;
}

std::vector<std::int64_t> checkpoints_to_drop(const std::vector<v1::Checkpoint>& checkpoints,
                                              std::int64_t limit, std::int64_t best_step) {
  std::int64_t resume_step = 0;
  std::vector<std::int64_t> scheduled;
  for (const v1::Checkpoint& checkpoint : checkpoints) {
    if (!checkpoint.model_only()) resume_step = checkpoint.step();
    if (!checkpoint.interim()) scheduled.push_back(checkpoint.step());
  }

  std::vector<std::int64_t> dropped;
  for (std::int64_t count = std::ssize(scheduled); const std::int64_t step : scheduled) {
    if (limit == 0 || count <= limit) break;
    if (step == best_step || step == scheduled.back()) continue;
    --count;
    if (step != resume_step) dropped.push_back(step);
  }
  for (const v1::Checkpoint& checkpoint : checkpoints) {
    if (checkpoint.interim() && checkpoint.step() < resume_step)
      dropped.push_back(checkpoint.step());
  }
  return dropped;
}

void drop_superseded(std::vector<v1::Event>& events) {
  std::optional<std::int64_t> back_to;
  const auto is_superseded = [&](const v1::Event& event) {
    if (event.has_resumed())
      back_to = std::min(back_to.value_or(INT64_MAX), event.resumed().step());
    if (!back_to) return false;
    if (event.has_message()) return event.message().step() > *back_to;
    if (event.has_metrics()) return event.metrics().step() > *back_to;
    if (event.has_checkpoint()) return event.checkpoint().step() > *back_to;
    if (!event.has_evaluation()) return event.has_completion() || event.has_comparison();
    return event.evaluation().step() > *back_to || *back_to == 0 || event.evaluation().of_result();
  };
  std::vector<v1::Event> kept;
  for (auto event = events.rbegin(); event != events.rend(); ++event) {
    if (!is_superseded(*event)) kept.push_back(std::move(*event));
  }
  std::ranges::reverse(kept);
  events = std::move(kept);
}

void note_metrics(const v1::Event& event, v1::Job& job) {
  if (const v1::Event::Metrics& steps = event.metrics(); event.has_metrics()) {
    (*job.mutable_metrics())["loss"] = steps.loss();
    v1::Job::Progress& progress = *job.mutable_progress();
    if (steps.step() > progress.step()) progress.set_tokens(progress.tokens() + steps.tokens());
    progress.set_step(std::max(progress.step(), steps.step()));
    const double count = static_cast<double>(std::max<std::int64_t>(steps.steps(), 1));
    const double weight = progress.seconds_per_step() > 0 ? count / (count + 10) : 1;
    progress.set_seconds_per_step(
        std::lerp(progress.seconds_per_step(), steps.seconds() / count, weight));
  }
  for (const auto& [name, value] : event.evaluation().metrics())
    (*job.mutable_metrics())[name] = value;
}

std::optional<double> seconds_left(const v1::Job& job) {
  if (job.state() != v1::Job::RUNNING || !job.has_progress()) return std::nullopt;
  return static_cast<double>(job.summary().total_steps() - job.step()) *
         job.progress().seconds_per_step();
}

std::vector<std::string> places_of_answers(const v1::Rollouts& rollouts) {
  std::vector<std::string> places;
  for (const v1::Rollouts::Group& group : rollouts.groups())
    places.insert(places.end(), group.answers_size(), group.place());
  return places;
}

std::string describe_rows(const v1::Rollouts& rollouts) {
  constexpr int kMostNamed = 4;
  std::string text;
  for (int at = 0; at < std::min(rollouts.groups_size(), kMostNamed); ++at)
    text += (at > 0 ? "; " : "") + rollouts.groups(at).place();
  const int more = rollouts.groups_size() - kMostNamed;
  return more > 0 ? fmt::format("{} and {}", text, counted(more, "more row")) : text;
}

std::optional<std::string> why_not_in_dtype(const v1::JobSpec& spec, const v1::Device& device) {
  const auto lacks = [&](const char* cards) {
    return fmt::format("dtype: {} needs {} or later, and {} is {}", spec.dtype(), cards,
                       device.id(),
                       device.description().empty() ? "not one" : device.description());
  };
  if (spec.dtype() == "bf16" && is_before_ampere(device.compute_capability()))
    return lacks("an Ampere card");
  if (spec.dtype() == "fp8" && device.id() != "cpu" && device.compute_capability() < kAda)
    return lacks("an Ada or Hopper card");
  return std::nullopt;
}

std::optional<std::string> why_too_large(const v1::Summary& summary, const v1::Device& device) {
  constexpr std::size_t kMostAdvice = 3;
  const bool is_cpu = device.id() == "cpu" && summary.has_min_cpu_bytes();
  const bool is_turing =
      is_before_ampere(device.compute_capability()) && summary.has_min_turing_bytes();
  const auto need_of = [&](const auto& job) {
    if (is_cpu) return job.min_cpu_bytes();
    return is_turing ? job.min_turing_bytes() : job.min_device_bytes();
  };
  if (need_of(summary) <= device.memory_bytes()) return std::nullopt;
  std::vector<std::string> ways;
  // Settings may come to the same on this kind of device.
  std::set<std::int64_t> needs;
  for (const v1::Summary::Alternative& other : summary.alternatives()) {
    if (need_of(other) > device.memory_bytes() || ways.size() == kMostAdvice) continue;
    if (!needs.insert(need_of(other)).second) continue;
    ways.push_back(fmt::format("`{}` ({})", other.settings(), format_bytes(need_of(other))));
  }
  return fmt::format("it needs {} of memory, and {} has {}; {}", format_bytes(need_of(summary)),
                     device.id(), format_bytes(device.memory_bytes()),
                     ways.empty() ? "no usual setting makes it fit"
                                  : fmt::format("it would fit with {}", fmt::join(ways, " or ")));
}

v1::File describe_file(const fs::path& local, const std::string& path,
                       const std::stop_token& stop) {
  v1::File file;
  file.set_path(path);
  file.set_size_bytes(File::for_reading(local).size());
  file.set_sha256(sha256_of_file(local, stop));
  return file;
}

Files describe_folder(const fs::path& folder, const std::stop_token& stop) {
  Files files;
  for (const std::string& name : list_files(folder)) {
    *files.Add() = describe_file(folder / name, name, stop);
  }
  return files;
}

bool has_content(const fs::path& local, const v1::File& file, const std::stop_token& stop) {
  return fs::is_regular_file(local) && File::for_reading(local).size() == file.size_bytes() &&
         sha256_of_file(local, stop) == file.sha256();
}

std::int64_t total_bytes(const Files& files) {
  std::int64_t total = 0;
  for (const v1::File& file : files) total += file.size_bytes();
  return total;
}

google::protobuf::Timestamp timestamp_now() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return google::protobuf::util::TimeUtil::MillisecondsToTimestamp(
      std::chrono::duration_cast<std::chrono::milliseconds>(now).count());
}

double seconds_of(const google::protobuf::Timestamp& time) {
  return static_cast<double>(time.seconds()) + time.nanos() / 1e9;
}

v1::Interruption interruption(v1::Interruption::Cause cause, const std::string& reason) {
  v1::Interruption result;
  result.set_cause(cause);
  result.set_reason(reason);
  return result;
}

v1::Event message_event(v1::Event::Message::Level level, const std::string& text,
                        std::int64_t step) {
  v1::Event event;
  event.mutable_message()->set_step(step);
  event.mutable_message()->set_level(level);
  event.mutable_message()->set_text(text);
  return event;
}

}  // namespace hone
