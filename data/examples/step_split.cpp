#include "data/examples/step_split.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace hone::data {
namespace {

// A tree costs some copies, and rules out some variants of attention.
constexpr double kLeastSaving = 1.0 / 16;

// In tokens.
std::int64_t cost_of(Examples pass, const arch::Sharing& sharing) {
  double cost = 0;
  for (const auto& [sequence, number, shared] : branches_of(pass, sharing))
    cost += sequence.size() - shared + std::ceil(sharing.cost_of_shared_token * shared);
  return static_cast<std::int64_t>(cost);
}

// Cuts a list of examples into runs. It counts only what an example shares with its neighbour,
// which in a sorted list is nearly all.
class Cutter {
 public:
  Cutter(Examples examples, const arch::Sharing& sharing) : examples_(examples) {
    for (std::size_t at = 0; at < examples.size(); ++at) {
      alone_.push_back(cost_of(examples.subspan(at, 1), sharing));
      following_.push_back(at > 0 && sharing.is_on
                               ? cost_of(examples.subspan(at - 1, 2), sharing) - alone_[at - 1]
                               : alone_[at]);
    }
  }

  std::vector<Examples> fill_greedily(std::int64_t limit) const {
    std::vector<Examples> runs;
    for (std::size_t first = 0, end = 0; first < examples_.size(); first = end) {
      std::int64_t cost = alone_[end++];
      for (; end < examples_.size() && cost + following_[end] <= limit; ++end)
        cost += following_[end];
      runs.push_back(examples_.subspan(first, end - first));
    }
    return runs;
  }

  // With the lowest limit that gives no more runs than `count`, as `enough` does.
  std::vector<Examples> fill_evenly(std::size_t count, std::int64_t enough) const {
    for (std::int64_t too_low = 0; count > 1 && enough - too_low > 1;) {
      const std::int64_t middle = std::midpoint(too_low, enough);
      (fill_greedily(middle).size() <= count ? enough : too_low) = middle;
    }
    return fill_greedily(enough);
  }

 private:
  Examples examples_;
  std::vector<std::int64_t> alone_;
  std::vector<std::int64_t> following_;
};

std::int64_t count_tokens(Examples examples) {
  std::int64_t tokens = 0;
  for (const Example& example : examples) tokens += example.size();
  return tokens;
}

// Neighbours in the tree stay on one rank, unless an even split is done sooner without that.
std::vector<RankShare> split_tree(Examples step, std::size_t ranks, const arch::Sharing& sharing) {
  RankShare sorted(step.begin(), step.end());
  sort_by_prefix(sorted, sharing);
  if (ranks == 1) return {sorted};
  const arch::Sharing by_work{.is_on = true, .longest_short = sharing.longest_short};
  std::vector<RankShare> runs;
  for (const Examples run : Cutter(sorted, by_work).fill_evenly(ranks, count_tokens(step)))
    runs.emplace_back(run.begin(), run.end());
  runs.resize(ranks);
  std::vector<RankShare> even = split_by_rank(step, ranks);
  for (RankShare& share : even) sort_by_prefix(share, sharing);

  const auto most_work = [&](const std::vector<RankShare>& shares) {
    std::int64_t most = 0;
    for (const RankShare& share : shares) most = std::max(most, cost_of(share, by_work));
    return most;
  };
  return most_work(runs) < most_work(even) ? runs : even;
}

}  // namespace

std::vector<Examples> split_into_passes(Examples examples, std::int64_t limit,
                                        const arch::Sharing& sharing) {
  const Cutter cutter(examples, sharing);
  // The lowest limit that needs no more passes also has the lowest peak of memory.
  return cutter.fill_evenly(cutter.fill_greedily(limit).size(), limit);
}

std::vector<RankShare> split_by_rank(Examples examples, std::size_t ranks) {
  std::vector longest_first(examples.begin(), examples.end());
  std::ranges::stable_sort(longest_first, std::greater(), &Example::size);
  std::vector<RankShare> shares(ranks);
  std::vector<std::int64_t> tokens(ranks);
  for (const Example& example : longest_first) {
    const auto fewest = std::ranges::min_element(tokens);
    *fewest += example.size();
    shares[fewest - tokens.begin()].push_back(example);
  }
  for (RankShare& share : shares) std::ranges::stable_sort(share, {}, &Example::index);
  return shares;
}

StepSplit::StepSplit(Examples step, std::size_t ranks, const arch::Layout& layout)
    : layout_(layout) {
  if (count_shared(step, layout.sharing) < kLeastSaving * count_tokens(step)) layout_.sharing = {};
  shares_ =
      layout_.sharing.is_on ? split_tree(step, ranks, layout_.sharing) : split_by_rank(step, ranks);
}

std::vector<Examples> StepSplit::passes() const {
  std::vector<Examples> all;
  for (std::size_t rank = 0; rank < shares_.size(); ++rank)
    std::ranges::copy(passes_of(rank), std::back_inserter(all));
  return all;
}

}  // namespace hone::data
