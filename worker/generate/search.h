// The search for one request's answer: greedy, sampled or with beams, by transformers' rules.
#pragma once

#include "worker/generate/pages.h"
#include "worker/generate/request.h"

namespace hone::train {

struct Beam {
  // With the prompt, or the decoder's start.
  std::vector<std::int32_t> tokens;
  // Of those that the model has read. Beams that branch share the pages of their common past.
  PageList pages;
  // The sum of its tokens' log probabilities, and once it has ended, with the length penalty.
  float score = 0;
  // Its number in the last pass, or that of the beam that it has branched from.
  std::optional<std::int32_t> last_number;
};

// A way to go on. With one beam, the only one is the token that was chosen.
struct Candidate {
  float score;
  std::size_t beam;
  std::int32_t token;
  // As in Answer.
  std::vector<TokenChance> chances;
};

class Search {
 public:
  // The pools are for the decoder's tokens and for their source.
  Search(const Request& request, const arch::Architecture& model, PagePool& own, PagePool& sources);

  const Request& request() const { return request_; }
  const data::Decoding& decoding() const { return *request_.decoding; }
  // What the decoder begins with. Unlike a beam's tokens, these still tell images apart.
  Ids start() const { return start_; }
  // Empty for a model without an encoder.
  Ids source() const { return source_; }
  PageList& source_pages() { return source_pages_; }
  std::int64_t length_limit() const { return length_limit_; }

  // Best first, and none once it has ended. They are equally long, and have read equally far.
  std::vector<Beam>& beams() { return running_; }
  const std::vector<Beam>& beams() const { return running_; }
  std::int64_t length() const { return std::ssize(running_.front().tokens); }
  std::int64_t read() const { return running_.front().pages.length(); }
  // A beam's ids from where it has read up to `end`.
  std::vector<std::int32_t> unread_ids(const Beam& beam, std::int64_t end) const;
  // Gives up its pages, so that it reads everything again.
  void forget();

  // How many candidates of each beam it needs, so that enough go on even if some end.
  std::int64_t candidates_wanted() const;
  void advance(std::vector<Candidate> candidates);
  // With one beam it grows token by token, and with more it is empty until the end.
  const Answer& answer() const { return answer_; }

 private:
  bool is_end(std::int32_t token) const;
  bool reaches_stop(const Beam& beam, std::int32_t token) const;
  float penalised(float score, std::int64_t length) const;
  bool may_improve(const std::vector<Beam>& beams, std::int64_t length) const;
  void advance_beams(std::vector<Candidate> candidates);
  void finish();

  Request request_;
  Ids source_;
  Ids start_;
  std::int64_t length_limit_;
  PageList source_pages_;
  std::vector<Beam> running_;
  std::vector<Beam> ended_;
  Answer answer_;
};

}  // namespace hone::train
