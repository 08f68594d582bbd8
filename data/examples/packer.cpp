#include "data/examples/packer.h"

namespace hone::data {

void Packer::add_whole(std::int64_t place, const TokenizedRow& example) {
  if (open_.ids.size() + example.ids.size() > length_) flush();
  append(place, example.ids, example.labels, false);
}

void Packer::add_text(std::int64_t place, std::span<const std::int32_t> ids) {
  while (!ids.empty()) {
    const auto piece = ids.first(std::min(ids.size(), length_ - open_.ids.size()));
    append(place, piece, piece, true);
    ids = ids.subspan(piece.size());
  }
}

void Packer::append(std::int64_t place, std::span<const std::int32_t> ids,
                    std::span<const std::int32_t> labels, bool is_text) {
  const std::size_t start = open_.ids.size();
  if (start == 0) place_ = place;
  open_.ids.insert(open_.ids.end(), ids.begin(), ids.end());
  open_.labels.insert(open_.labels.end(), labels.begin(), labels.end());
  if (start > 0 && !(is_text && ends_in_text_)) open_.labels[start] = kNewSequence;
  ends_in_text_ = is_text;
  if (open_.ids.size() == length_) flush();
}

void Packer::flush() {
  if (count_learnt(open_.labels) > 0) sink_(place_, open_);
  open_ = {};
}

}  // namespace hone::data
