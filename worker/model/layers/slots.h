// What passes between a stack's blocks besides the residual stream. A layer declares the slots that
// it uses, so that a block can be run again from its inputs alone.
#pragma once

#include <compare>
#include <map>
#include <set>

#include "worker/ops/autograd.h"

namespace hone::models {

struct Slot {
  enum class Kind {
    // The encoder's output. It is undefined once the batch's cache holds the sources.
    kEncoded,
    // What an attention layer lends to later ones.
    kKeys,
    kValues,
    // One block's part of arch::LayerInputs.
    kLayerInput,
    // [2, experts] in fp32, summed over the tokens and the layers so far: how often each expert was
    // picked, and its probability.
    kRouterLoad,
    // For an aggregator: the features of one tower, cell by cell; and each cell's image's context.
    kCellFeatures,
    kImageContext,
  };

  Kind kind;
  std::size_t index = 0;

  auto operator<=>(const Slot&) const = default;
};

using Slots = std::map<Slot, at::Tensor>;

struct SlotUse {
  std::set<Slot> reads;
  std::set<Slot> writes;
};

}  // namespace hone::models
