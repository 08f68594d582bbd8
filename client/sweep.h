// A grid of settings, and how its runs compare.
#pragma once

#include <string>
#include <vector>

#include "common/base/json.h"
#include "hone/v1/job_service.pb.h"

namespace hone::client {

inline constexpr std::size_t kMostRuns = 256;

// Every combination of `KEY=A,B` and the like, each as an object. The last key changes fastest.
std::vector<Json> combinations_of(const std::vector<std::string>& axes);

// One run's way so far, by the metric of its best model, or else by its training loss.
class Standing {
 public:
  void add(const v1::WatchJobResponse& news);

  const v1::Job& job() const { return job_; }
  std::string metric() const;
  // Its latest; NaN if it has none.
  double value() const;
  // Runs that have succeeded come first, and among those the better.
  bool is_ahead_of(const Standing& other) const;
  // The median rule: whether, at least a quarter of its way and before its end, its best evaluation
  // is worse than the median of the best that the others had as far. It takes two others.
  bool has_fallen_behind(const std::vector<Standing>& all) const;

 private:
  // Lower is better.
  double cost(double value) const;
  double best_cost_until(double progress) const;

  v1::Job job_;
  // By the share of the steps at which each was measured.
  std::map<double, double> costs_;
};

}  // namespace hone::client
