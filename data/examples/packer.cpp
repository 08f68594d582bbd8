#include "data/examples/packer.h"

#include <algorithm>
#include <map>

namespace hone::data {

void Packer::Bin::append(std::int64_t first_place, std::span<const std::int32_t> ids,
                         std::span<const std::int32_t> labels, bool is_new_sequence) {
  const std::size_t start = tokens.ids.size();
  if (start == 0) place = first_place;
  tokens.ids.insert(tokens.ids.end(), ids.begin(), ids.end());
  tokens.labels.insert(tokens.labels.end(), labels.begin(), labels.end());
  if (start > 0 && is_new_sequence) tokens.labels[start] = kNewSequence;
}

void Packer::add_whole(std::int64_t place, const TokenizedRow& example) {
  for (std::size_t first = 0; first < example.ids.size(); first += length_) {
    const std::size_t size = std::min(length_, example.ids.size() - first);
    if (order_ == Order::kOfRows && open_.tokens.ids.size() + size > length_) close(open_);
    (order_ == Order::kOfRows ? open_ : waiting_.emplace_back())
        .append(place, std::span(example.ids).subspan(first, size),
                std::span(example.labels).subspan(first, size), true);
  }
  if (order_ == Order::kBestFit) {
    if (++waiting_rows_ == kWindow) pack_waiting();
    return;
  }
  ends_wrapped_ = false;
  if (open_.tokens.ids.size() == length_) close(open_);
}

void Packer::add_wrapped(std::int64_t place, std::span<const std::int32_t> ids,
                         std::span<const std::int32_t> labels) {
  for (std::size_t first = 0; first < ids.size();) {
    const std::size_t size = std::min(ids.size() - first, length_ - open_.tokens.ids.size());
    open_.append(place, ids.subspan(first, size), labels.subspan(first, size),
                 !std::exchange(ends_wrapped_, true));
    if (open_.tokens.ids.size() == length_) close(open_);
    first += size;
  }
}

// Of the bins with equal room, the one that came to have it first takes the row.
void Packer::pack_waiting() {
  std::ranges::stable_sort(waiting_, std::greater(),
                           [](const Bin& row) { return row.tokens.ids.size(); });
  std::vector<Bin> bins;
  std::multimap<std::size_t, std::size_t> by_room;
  for (const auto& [place, row] : waiting_) {
    const auto best = by_room.lower_bound(row.ids.size());
    const std::size_t index = best == by_room.end() ? bins.size() : by_room.extract(best).mapped();
    if (index == bins.size()) bins.emplace_back();
    bins[index].append(place, row.ids, row.labels, true);
    by_room.emplace(length_ - bins[index].tokens.ids.size(), index);
  }
  for (Bin& bin : bins) close(bin);
  waiting_.clear();
  waiting_rows_ = 0;
}

void Packer::close(Bin& bin) const {
  if (count_learnt(bin.tokens.labels) > 0) sink_(bin.place, bin.tokens);
  bin = {};
}

void Packer::flush() {
  pack_waiting();
  close(open_);
}

}  // namespace hone::data
