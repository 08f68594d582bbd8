// Which rows of its sources a part takes, and how often.
#pragma once

#include <functional>
#include <random>

#include "common/spec/data_parts.h"

namespace hone::data {

// What a part takes of one source.
struct Draw {
  // Of each slice: its first row, and the one after its last.
  std::vector<std::pair<std::int64_t, std::int64_t>> ranges;
  // The rows in those, and how many the mixture wants. Both are -1 if they were not counted.
  std::int64_t rows = -1;
  std::int64_t wanted = -1;

  // The rows from the first on that are taken at all.
  std::int64_t distinct() const { return rows < 0 ? INT64_MAX : std::min(rows, wanted); }
  // How often the one with that number is, from 0. The repeats are spread evenly.
  std::int64_t copies_of(std::int64_t row) const;
};

// `count` gives the rows of a slice's split. It is asked only where they matter, or if
// `needs_counts`.
std::vector<Draw> plan_draws(const spec::DataPart& part, bool needs_counts,
                             const std::function<std::int64_t(int source, int slice)>& count);

// Chooses the job's share of a known number of rows as they pass, each set of that size being
// equally likely.
class HoldOut {
 public:
  HoldOut(std::int64_t rows, const v1::JobSpec& spec);
  bool takes_next();

 private:
  std::int64_t left_;
  std::int64_t wanted_;
  std::mt19937_64 random_;
};

}  // namespace hone::data
