#include "worker/generate/search.h"

namespace hone::train {
namespace {

// As penalties see an image's tokens.
std::int32_t stand_in_for_images(const arch::Architecture& model) {
  const std::int32_t token = model.vision ? model.vision->image_token.value_or(0) : 0;
  return token < model.vocab_size() ? token : 0;
}

}  // namespace

Search::Search(const Request& request, const arch::Architecture& model, PagePool& own,
               PagePool& sources)
    : request_(request),
      source_(model.seq2seq ? request.prompt : Ids()),
      start_(model.seq2seq ? Ids(&decoding().decoder_start_token, 1) : request.prompt),
      length_limit_(
          std::max(std::min(std::ssize(start_) + decoding().max_new_tokens, decoding().max_length),
                   std::ssize(start_) + 1)),
      source_pages_(sources) {
  running_.push_back({data::without_images(start_, stand_in_for_images(model)), PageList(own)});
}

std::vector<std::int32_t> Search::unread_ids(const Beam& beam, std::int64_t end) const {
  std::vector<std::int32_t> ids;
  for (std::int64_t at = beam.pages.length(); at < end; ++at)
    ids.push_back(at < std::ssize(start_) ? start_[at] : beam.tokens[at]);
  return ids;
}

void Search::forget() {
  source_pages_.shorten(0);
  for (Beam& beam : running_) {
    beam.pages.shorten(0);
    beam.last_number.reset();
  }
}

std::int64_t Search::candidates_wanted() const {
  return std::max<std::int64_t>(2, 1 + std::ssize(decoding().end_tokens)) * decoding().num_beams;
}

void Search::advance(std::vector<Candidate> candidates) {
  if (decoding().num_beams > 1) return advance_beams(std::move(candidates));
  Candidate& chosen = candidates.front();
  const bool ends = length() + 1 == length_limit_ || is_end(chosen.token) ||
                    reaches_stop(running_.front(), chosen.token);
  running_.front().tokens.push_back(chosen.token);
  answer_.tokens.push_back(chosen.token);
  if (!chosen.chances.empty()) answer_.chances.push_back(std::move(chosen.chances));
  if (ends) finish();
}

void Search::advance_beams(std::vector<Candidate> candidates) {
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::score);
  candidates.resize(std::min(std::ssize(candidates), candidates_wanted()));
  const std::size_t width = decoding().num_beams;
  const std::int64_t longer = length() + 1;
  std::vector<Beam> next;
  for (std::size_t rank = 0;
       rank < candidates.size() && (rank == 0 || std::isfinite(candidates[rank].score)); ++rank) {
    const Candidate& way = candidates[rank];
    const bool ends =
        longer == length_limit_ || is_end(way.token) || reaches_stop(running_[way.beam], way.token);
    if (ends ? rank >= width : next.size() == width) continue;
    Beam& beam = (ends ? ended_ : next).emplace_back(running_[way.beam]);
    beam.tokens.push_back(way.token);
    beam.score = ends ? penalised(way.score, longer) : way.score;
    if (ends) beam.pages.shorten(0);
  }
  std::ranges::stable_sort(ended_, std::greater(), &Beam::score);
  while (ended_.size() > width) ended_.pop_back();
  running_ = std::move(next);
  if (!running_.empty() && (ended_.size() < width || may_improve(running_, longer))) return;
  answer_.tokens.assign(ended_.front().tokens.begin() + std::ssize(start_),
                        ended_.front().tokens.end());
  finish();
}

void Search::finish() {
  running_.clear();
  const bool is_full = std::ssize(start_) + std::ssize(answer_.tokens) == length_limit_;
  const bool has_stopped = decoding().stop_strings && decoding().stop_strings->end(answer_.tokens);
  answer_.has_end_token = is_end(answer_.tokens.back());
  answer_.is_cut =
      is_full && !has_stopped && (!answer_.has_end_token || !decoding().forced_eos_tokens.empty());
}

bool Search::is_end(std::int32_t token) const {
  return std::ranges::count(decoding().end_tokens, token) > 0;
}

bool Search::reaches_stop(const Beam& beam, std::int32_t token) const {
  if (!decoding().stop_strings) return false;
  std::vector answer(beam.tokens.begin() + std::ssize(start_), beam.tokens.end());
  answer.push_back(token);
  return decoding().stop_strings->end(answer);
}

float Search::penalised(float score, std::int64_t length) const {
  return score /
         static_cast<float>(std::pow(length - std::ssize(start_), decoding().length_penalty));
}

bool Search::may_improve(const std::vector<Beam>& beams, std::int64_t length) const {
  using enum data::Decoding::EarlyStopping;
  if (decoding().early_stopping == kYes) return false;
  const bool at_best = decoding().early_stopping == kNever && decoding().length_penalty > 0;
  return penalised(beams.front().score, at_best ? length_limit_ : length) > ended_.back().score;
}

}  // namespace hone::train
