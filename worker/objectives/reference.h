#pragma once

#include <unordered_map>

#include "worker/engine/scoring.h"

namespace hone::train {

// The model as the job found it, without a second copy of it. Beside a new adapter, that is the
// base with the adapter off. Otherwise its scores are computed before the model changes, and kept.
//
// All ranks call each function together, with the same examples. The engine must outlive it.
class Reference {
 public:
  Reference(const Engine& engine, bool is_kept) : engine_(engine), is_kept_(is_kept) {}

  const Engine& engine() const { return engine_; }
  bool is_kept() const { return is_kept_; }

  // Scores the examples and keeps that, unless it knows them all. It waits for the device.
  void keep(Examples examples, const arch::Layout& layout);
  // As `score`.
  Tensor log_probs(Examples examples, const arch::Layout& layout) const;

  // What it has kept, as docs/formats.md describes it.
  void save(const fs::path& file) const;
  void load(const fs::path& file);

 private:
  const Engine& engine_;
  bool is_kept_;
  // By a hash of the sequence's ids and labels.
  std::unordered_map<std::uint64_t, float> kept_;
};

}  // namespace hone::train
