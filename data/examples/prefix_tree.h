// The sequences of a pass as a tree, in which each distinct prefix is there once.
#pragma once

#include "arch/plan/memory.h"
#include "data/examples/token_file.h"

namespace hone::data {

// A sequence, and where it leaves the one before it.
struct Branch {
  Example sequence;
  // Among `sequences_of` the examples.
  std::size_t number;
  // How many of its first tokens the branch before it has too. It may be all.
  std::int64_t shared;
};

// Depth first, so the sequences that have a token follow each other. Without sharing they keep
// their order, and share nothing.
std::vector<Branch> branches_of(Examples examples, const arch::Sharing& sharing);

// Puts examples with like beginnings next to each other.
void sort_by_prefix(std::span<Example> examples, const arch::Sharing& sharing);

// The tokens that a pass of the examples need not compute.
std::int64_t count_shared(Examples examples, const arch::Sharing& sharing);

// Of that pass, but for its tiles.
arch::PassSize size_of_pass(Examples examples, const arch::Sharing& sharing);

}  // namespace hone::data
