#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "hone/v1/job.pb.h"

namespace hone::report {

struct Point {
  double step;
  double value;
};

// What a chart shows. They sort as they are to be shown.
struct Subject {
  int place;
  std::string title;

  auto operator<=>(const Subject&) const = default;
};

// The figures of one job's log, in bounded memory however long that grows. A long curve is held as
// the means of runs of steps.
class Curves {
 public:
  static constexpr std::size_t kMostPoints = 500;

  explicit Curves(const v1::JobSpec& spec);

  // In the order of the log. A Resumed event takes back what it supersedes.
  void add(const v1::Event& event);

  std::set<Subject> subjects() const;
  // By step, and only finite values.
  std::vector<Point> points(const Subject& subject) const;

 private:
  struct Run {
    std::int64_t last_step;
    double sum;
    std::int64_t count;
  };
  struct Series {
    std::vector<Run> runs;
    // The values in a full run.
    std::int64_t width = 1;
  };

  void add(const Subject& subject, std::int64_t step, double value);
  void add_evaluation(const v1::Event::Evaluation& evaluation);

  bool has_method_metrics_;
  // The endings of the names of the evaluations' metrics that are shown.
  std::vector<std::string> kinds_;
  std::map<Subject, Series> series_;
};

}  // namespace hone::report
