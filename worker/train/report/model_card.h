#pragma once

#include <string>

#include "data/prepare/report.h"
#include "worker/train/report/history.h"

namespace hone::train {

// What a result was made from, and what training changed. It holds no time, so that a repeated job
// gives the same card.
struct ModelCard {
  const v1::Job& job;
  const data::DataReport& rows;
  const History& history;
  // The result's own figures on the validation and the test rows.
  Metrics measured;
  std::string precision;
  std::string base_fingerprint;

  // As README.md, with the header that the Hub reads.
  void write(const fs::path& folder) const;
};

}  // namespace hone::train
