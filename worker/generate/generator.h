// Continuous batching: many requests' answers grow side by side, and one that waits takes the place
// of one that ends.
#pragma once

#include <list>

#include "arch/plan/generation.h"
#include "worker/generate/reader.h"

namespace hone::train {

// An answer depends on the other requests only by rounding. The model's weights must not change
// while it has any. One thread at a time may use it.
class Generator {
 public:
  using Id = std::size_t;
  // Told of a request whenever it has got a token. The answer is valid during the call.
  using Listener = std::function<void(Id, const Answer&, bool has_ended)>;

  struct Counts {
    // All that have gone through the decoder, and those that a request took over from another.
    std::int64_t tokens_read = 0;
    std::int64_t tokens_shared = 0;
    std::int64_t most_pages = 0;
  };

  Generator(const Engine& engine, const arch::GenerationLimits& limits);

  // Requests are numbered from 0, and begin in that order as far as there is room.
  Id add(const Request& request);
  // Does nothing to one that has ended.
  void cancel(Id id);
  bool is_idle() const { return waiting_.empty() && running_.empty(); }

  // Runs one pass. If that runs out of memory, later ones are smaller. It throws
  // c10::OutOfMemoryError only if a request does not fit alone, and NeedsSmallerLayout among ranks
  // that divide the weights.
  void step(const Listener& listen);

  const Counts& counts() const { return counts_; }
  std::int64_t pages_in_use() const { return reader_.pages_in_use(); }

 private:
  struct Entry {
    Id id;
    Request request;
    // Made when its turn first comes.
    std::optional<Search> search;
    // In the next pass it reads no further, so that another can go on from its recurrent state.
    std::int64_t pause_at = INT64_MAX;
    std::vector<data::ImageSpan> images;

    // An image is read whole. This is the one that a pass would cut if it ended there, or null.
    const data::ImageSpan* image_around(std::int64_t cut) const;
  };
  // The running entry that has a search's first tokens, or will have.
  struct Match {
    Entry* entry = nullptr;
    std::int64_t tokens = 0;
  };

  std::int64_t most_pages() const { return limits_.cached_tokens / ops::kPageTokens; }
  std::int64_t pages_wanted();
  void set_last_aside();
  void admit();
  // The best that it can take over now, and the best that it could if it waited.
  std::pair<Match, Match> find_matches(const Entry& waiting);
  std::vector<Reader::Reading> plan_pass();
  void shrink();
  void advance(const std::vector<Search*>& searches, std::vector<std::vector<Candidate>> choices,
               const Listener& listen);

  Engine engine_;
  arch::GenerationLimits limits_;
  arch::Sharing sharing_;
  bool is_recurrent_;
  Reader reader_;
  std::list<Entry> waiting_;
  std::list<Entry> running_;
  Id next_id_ = 0;
  // One has been set aside, and none has ended since.
  bool is_crowded_ = false;
  Counts counts_;
};

}  // namespace hone::train
