#pragma once

#include "common/base/files.h"
#include "worker/adapters/lora.h"

namespace hone::adapters {

// An adapter for generation that leaves the model as it is, so that several can share one base and
// one pass. The model has no adapter of its own, and must outlive it.
class GuestAdapter {
 public:
  // Refuses an adapter that changes more than the decoder's blocks, or any weight as a whole.
  GuestAdapter(const models::Model& model, const fs::path& folder);
  GuestAdapter(const GuestAdapter&) = delete;
  GuestAdapter& operator=(const GuestAdapter&) = delete;

  const models::GuestTerms& terms() const { return terms_; }

 private:
  std::deque<ops::Weight> weights_;
  models::GuestTerms terms_;
};

}  // namespace hone::adapters
