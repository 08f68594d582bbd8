// Splits a step's examples among the ranks, and cuts each rank's share into passes.
#pragma once

#include "data/examples/prefix_tree.h"

namespace hone::data {

// Cuts examples, in order, into the fewest passes of at most `limit` tokens, as evenly as that
// allows.
std::vector<Examples> split_into_passes(Examples examples, std::int64_t limit,
                                        const arch::Sharing& sharing = {});

// The examples that one rank runs.
using RankShare = std::vector<Example>;

// The ranks get about as many tokens each, in the order of the step, and the first gets the longest
// example.
std::vector<RankShare> split_by_rank(Examples examples, std::size_t ranks);

// It follows from its arguments alone, so every rank finds the same. The examples are unpacked.
class StepSplit {
 public:
  StepSplit(Examples step, std::size_t ranks, const arch::Layout& layout);

  // It does not share prefixes if this step would gain next to nothing.
  const arch::Layout& layout() const { return layout_; }
  const RankShare& share_of(std::size_t rank) const { return shares_[rank]; }
  // They are valid while this lives.
  std::vector<Examples> passes_of(std::size_t rank) const {
    return split_into_passes(shares_[rank], layout_.tokens_per_pass, layout_.sharing);
  }
  // Of all ranks.
  std::vector<Examples> passes() const;

 private:
  arch::Layout layout_;
  std::vector<RankShare> shares_;
};

}  // namespace hone::data
