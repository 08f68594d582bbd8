#pragma once

#include <map>

#include "arch/architecture.h"
#include "worker/model/layers/batch.h"

namespace hone::models {

// Makes the angles of a stack's RoPEs for each batch. The stack must outlive it.
class RopeTables {
 public:
  explicit RopeTables(const arch::Stack& stack);

  void fill(Batch& batch) const;

 private:
  // They are put on the device by the first pass that needs them.
  struct Tables {
    // A row of them, and a second for long sequences.
    Tensor frequencies;
    Tensor axes;
  };

  static ops::Angles angles_of(const arch::Rope& rope, Tables& tables, const Batch& batch);

  mutable std::map<const arch::Rope*, Tables> tables_;
};

}  // namespace hone::models
