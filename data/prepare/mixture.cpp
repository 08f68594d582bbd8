#include "data/prepare/mixture.h"

#include <algorithm>
#include <cmath>

namespace hone::data {
namespace {

constexpr std::int64_t kMostRepeats = 1000;

bool has_share(const spec::Source& source) { return source.fraction || source.weight; }

// Under fractions the scarcest source is used up, as in TRL. Under weights the richest is.
void divide(const spec::DataPart& part, std::vector<Draw>& draws) {
  const auto share_of = [](const spec::Source& source) {
    return source.fraction.value_or(source.weight.value_or(1));
  };
  double sum = 0;
  for (const spec::Source& source : part.sources) sum += share_of(source);
  std::vector<double> totals;
  for (std::size_t index = 0; index < draws.size(); ++index) {
    const double share = share_of(part.sources[index]) / sum;
    if (share > 0 && draws[index].rows == 0)
      refuse("{}: there are no rows", part.sources[index].path);
    if (share > 0) totals.push_back(static_cast<double>(draws[index].rows) / share);
  }
  const double total =
      part.sources.front().fraction ? std::ranges::min(totals) : std::ranges::max(totals);
  for (std::size_t index = 0; index < draws.size(); ++index) {
    const double wanted = std::nearbyint(share_of(part.sources[index]) / sum * total);
    if (wanted > static_cast<double>(kMostRepeats * draws[index].rows))
      refuse(
          "the weights would repeat each row of {} more than {} times an epoch; lower its weight, "
          "or give fractions, which leave rows out instead",
          part.sources[index].path, kMostRepeats);
    draws[index].wanted = static_cast<std::int64_t>(wanted);
  }
}

// The first rows of a mixture would all be of its first source.
void shrink_to(std::int64_t most, std::vector<Draw>& draws) {
  double total = 0;
  for (const Draw& draw : draws) total += static_cast<double>(draw.wanted);
  if (total <= static_cast<double>(most)) return;
  double before = 0;
  const auto scaled = [&](double rows) {
    return std::llrint(rows / total * static_cast<double>(most));
  };
  for (Draw& draw : draws) {
    const double start = std::exchange(before, before + static_cast<double>(draw.wanted));
    draw.wanted = scaled(before) - scaled(start);
  }
}

}  // namespace

std::int64_t Draw::copies_of(std::int64_t row) const {
  return wanted <= rows ? 1 : (row + 1) * wanted / rows - row * wanted / rows;
}

std::vector<Draw> plan_draws(const spec::DataPart& part, bool needs_counts,
                             const std::function<std::int64_t(int source, int slice)>& count) {
  const bool has_shares = std::ranges::any_of(part.sources, has_share);
  const bool is_mixture = part.sources.size() > 1;
  std::vector<Draw> draws;
  for (const spec::Source& source : part.sources) {
    const int index = static_cast<int>(draws.size());
    Draw& draw = draws.emplace_back();
    const bool is_counted = needs_counts || has_shares || is_mixture;
    if (is_counted) draw.rows = 0;
    for (int number = 0; const spec::Slice& slice : source.slices) {
      const auto [first, end] = draw.ranges.emplace_back(
          slice.range_in(is_counted || slice.needs_count() ? count(index, number) : INT64_MAX));
      if (is_counted) draw.rows += end - first;
      ++number;
    }
    draw.wanted = draw.rows;
  }
  if (has_shares) divide(part, draws);
  if (is_mixture && part.max_rows > 0 && !part.packed) shrink_to(part.max_rows, draws);
  return draws;
}

HoldOut::HoldOut(std::int64_t rows, const v1::JobSpec& spec)
    : left_(rows), random_(spec::data_seed(spec)) {
  const auto all = static_cast<double>(rows);
  const double size = spec.test_split_size();
  const double wanted = size >= 1  ? size
                        : size > 0 ? std::ceil(all * size)
                                   : std::round(all * spec.validation_split_percentage() / 100);
  if (size >= std::max(all, 1.0))
    refuse("test_split_size is {}, and there are only {} rows", size, rows);
  wanted_ = std::min<std::int64_t>(rows - 1, std::llround(std::max(1.0, wanted)));
}

bool HoldOut::takes_next() {
  const bool takes = wanted_ > 0 && std::cmp_less(random_() % left_, wanted_);
  --left_;
  if (takes) --wanted_;
  return takes;
}

}  // namespace hone::data
