#pragma once

#include <chrono>
#include <cstdio>
#include <optional>
#include <string>

#include "hone/v1/job_service.pb.h"

namespace hone::cli {

// Shows a job as it runs: its events as lines and, if stderr is a terminal, a bar under them.
class Progress {
 public:
  Progress() = default;
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { erase_bar(); }

  void print(std::FILE* stream, const std::string& line);
  // Prints the events on stderr, but for the job's failure, which is the caller's to report.
  void print_events(const v1::WatchJobResponse& news);
  // Redraws the bar, and says when the job starts to wait for something new.
  void update(const v1::WatchJobResponse& news);

 private:
  using Clock = std::chrono::steady_clock;
  struct Sighting {
    std::int32_t attempt;
    std::int64_t step;
    Clock::time_point time;
  };

  std::string figures(const v1::Job& job);
  void erase_bar();

  bool bar_is_drawn_ = false;
  std::string obstacle_;
  std::optional<v1::Event::Metrics> metrics_;
  // The first finished step seen in this attempt, from which the pace is measured.
  std::optional<Sighting> first_;
};

}  // namespace hone::cli
