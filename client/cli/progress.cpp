#include "client/cli/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>

#include "client/cli/present.h"
#include "common/base/text.h"

namespace hone::cli {
namespace {

// 0 unless stderr is a terminal that can erase a line.
int terminal_width() {
  winsize size{};
  if (::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0 || environment("TERM") == "dumb") return 0;
  return size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

void Progress::erase_bar() {
  if (std::exchange(bar_is_drawn_, false)) std::fputs("\r\x1b[K", stderr);
}

void Progress::print(std::FILE* stream, const std::string& line) {
  erase_bar();
  fmt::print(stream, "{}\n", as_log_entry(line));
  if (std::fflush(stream) != 0) fail_with_errno("cannot write the output");
}

void Progress::print_events(const v1::WatchJobResponse& news) {
  for (const v1::Event& event : news.events()) {
    if (event.state_change().state() != v1::Job::FAILED) print(stderr, describe(event));
  }
}

std::string Progress::figures(const v1::Job& job) {
  std::string text = fmt::format("{}/{}", job.step(), job.summary().total_steps());
  if (metrics_) {
    text += fmt::format("  loss {:.4f}  lr {:.2e}  {:.0f} tokens/s", metrics_->loss(),
                        metrics_->learning_rate(), metrics_->tokens_per_second());
  }
  if (job.step() > 0 && (!first_ || first_->attempt != job.attempt())) {
    first_ = {job.attempt(), job.step(), Clock::now()};
  }
  if (!first_ || job.step() <= first_->step) return text;
  const auto per_step = (Clock::now() - first_->time) / (job.step() - first_->step);
  const std::chrono::hh_mm_ss left(per_step * (job.summary().total_steps() - job.step()));
  return text + fmt::format("  {}:{:02}:{:02} left", left.hours().count(), left.minutes().count(),
                            left.seconds().count());
}

void Progress::update(const v1::WatchJobResponse& news) {
  const v1::Job& job = news.job();
  for (const v1::Event& event : news.events()) {
    if (event.has_metrics()) metrics_ = event.metrics();
  }
  if (std::exchange(obstacle_, job.obstacle()) != job.obstacle() && !obstacle_.empty()) {
    print(stderr, "waiting: " + obstacle_);
  }

  erase_bar();
  const std::int64_t width = terminal_width();
  const std::int64_t total = job.summary().total_steps();
  if (width == 0 || job.state() != v1::Job::RUNNING || total == 0) return;
  const std::int64_t cells = std::clamp<std::int64_t>(width - 72, 8, 40);
  const std::string done(std::clamp<std::int64_t>(cells * job.step() / total, 0, cells), '#');
  const std::string line = fmt::format("[{:-<{}}] {}", done, cells, figures(job));
  // A line that wrapped could not be erased.
  fmt::print(stderr, "{:.{}}", line, width - 1);
  bar_is_drawn_ = true;
}

}  // namespace hone::cli
