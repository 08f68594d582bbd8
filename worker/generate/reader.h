#pragma once

#include "worker/generate/search.h"

namespace hone::train {

// Sends searches' tokens through the model, and keeps what later tokens need of them. It must
// outlive the searches that it makes.
class Reader {
 public:
  // A search's part in a pass: each of its beams reads up to `end`.
  struct Reading {
    Search* search;
    std::int64_t end;
  };

  explicit Reader(const Engine& engine) : engine_(engine) {}

  Search make_search(const Request& request) {
    return {request, engine_.model.architecture(), own_, sources_};
  }
  // In the fuller of the two pools, for the decoder's tokens and for their sources.
  std::int64_t pages_in_use() const { return std::max(own_.in_use(), sources_.in_use()); }

  // Returns the logits of each beam that has read all of its tokens; undefined if none has. A
  // search that takes no part loses a recurrent layer's state, and must forget what it has read.
  // The cache grows ahead of need only up to `most_pages`.
  at::Tensor read(const std::vector<Reading>& readings, std::int64_t most_pages);
  // Frees the cache, once every search has forgotten.
  void clear();

 private:
  Engine engine_;
  PagePool own_;
  PagePool sources_;
  // In pages.
  std::int64_t own_capacity_ = 0;
  std::int64_t source_capacity_ = 0;
  models::Cache cache_;
};

}  // namespace hone::train
