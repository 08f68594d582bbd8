#include "data/examples/prefix_tree.h"

#include <algorithm>

namespace hone::data {
namespace {

bool is_long(const Example& sequence, const arch::Sharing& sharing) {
  return sequence.size() > sharing.longest_short;
}

// An image's tokens all have its number, so two sequences never part within one.
std::int64_t common_prefix(const Example& one, const Example& other) {
  return std::ranges::mismatch(one.ids, other.ids).in1 - one.ids.begin();
}

// A sequence comes after those that go on from its end, and so needs no token of its own.
bool comes_before(const Example& one, const Example& other, const arch::Sharing& sharing) {
  if (is_long(one, sharing) != is_long(other, sharing)) return is_long(one, sharing);
  const std::int64_t fork = common_prefix(one, other);
  if (fork == one.size() || fork == other.size()) return one.size() > other.size();
  return one.ids[fork] < other.ids[fork];
}

}  // namespace

std::vector<Branch> branches_of(Examples examples, const arch::Sharing& sharing) {
  std::vector<Branch> branches;
  for (const Example& sequence : sequences_of(examples))
    branches.push_back({sequence, branches.size(), 0});
  if (!sharing.is_on) return branches;
  std::ranges::stable_sort(branches, [&](const Branch& one, const Branch& other) {
    return comes_before(one.sequence, other.sequence, sharing);
  });
  for (std::size_t at = 1; at < branches.size(); ++at) {
    const Example& before = branches[at - 1].sequence;
    if (is_long(before, sharing) == is_long(branches[at].sequence, sharing))
      branches[at].shared = common_prefix(before, branches[at].sequence);
  }
  return branches;
}

void sort_by_prefix(std::span<Example> examples, const arch::Sharing& sharing) {
  std::ranges::stable_sort(examples, [&](const Example& one, const Example& other) {
    return comes_before(one, other, sharing);
  });
}

std::int64_t count_shared(Examples examples, const arch::Sharing& sharing) {
  std::int64_t shared = 0;
  for (const Branch& branch : branches_of(examples, sharing)) shared += branch.shared;
  return shared;
}

arch::PassSize size_of_pass(Examples examples, const arch::Sharing& sharing) {
  arch::PassSize pass;
  for (const auto& [sequence, number, shared] : branches_of(examples, sharing)) {
    if (shared == 0) {
      pass.add(sequence.source_size(), sequence.decoder_size(), count_learnt(sequence.labels));
    } else {
      // Labels within the shared part are as a rule shared too.
      pass.add_branch(shared, sequence.size(), count_learnt(sequence.labels.subspan(shared - 1)));
    }
  }
  return pass;
}

}  // namespace hone::data
