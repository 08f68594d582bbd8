#include "worker/generate/pages.h"

#include <utility>

#include "worker/kernels/paged_attention.h"

namespace hone::train {
namespace {

using kernels::kPageTokens;

std::int64_t pages_for(std::int64_t tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

}  // namespace

std::int32_t PagePool::take() {
  if (free_.empty()) {
    free_.push_back(static_cast<std::int32_t>(made()));
    holders_.push_back(0);
  }
  const std::int32_t page = free_.back();
  free_.pop_back();
  holders_[page] = 1;
  return page;
}

PageList::PageList(const PageList& other)
    : pool_(other.pool_), pages_(other.pages_), length_(other.length_) {
  for (const std::int32_t page : pages_) ++pool_->holders_[page];
}

PageList::PageList(PageList&& other) noexcept
    : pool_(other.pool_),
      pages_(std::exchange(other.pages_, {})),
      length_(std::exchange(other.length_, 0)) {}

PageList& PageList::operator=(PageList other) noexcept {
  std::swap(pool_, other.pool_);
  std::swap(pages_, other.pages_);
  std::swap(length_, other.length_);
  return *this;
}

bool PageList::shares_open_page() const {
  return length_ % kPageTokens != 0 && pool_->holders_[pages_.back()] > 1;
}

std::int64_t PageList::pages_to_reach(std::int64_t length) const {
  if (length <= length_) return 0;
  return pages_for(length) - std::ssize(pages_) + (shares_open_page() ? 1 : 0);
}

void PageList::lengthen(std::int64_t length, Writes& writes) {
  if (shares_open_page()) {
    const std::int32_t shared = std::exchange(pages_.back(), pool_->take());
    --pool_->holders_[shared];
    for (std::int32_t row = 0; row < length_ % kPageTokens; ++row) {
      writes.copied.push_back(shared * kPageTokens + row);
      writes.copies.push_back(pages_.back() * kPageTokens + row);
    }
  }
  for (; length_ < length; ++length_) {
    const auto row = static_cast<std::int32_t>(length_ % kPageTokens);
    if (row == 0) pages_.push_back(pool_->take());
    writes.rows.push_back(pages_.back() * kPageTokens + row);
  }
}

void PageList::shorten(std::int64_t length) {
  for (length_ = length; std::ssize(pages_) > pages_for(length); pages_.pop_back()) {
    if (--pool_->holders_[pages_.back()] == 0) pool_->free_.push_back(pages_.back());
  }
}

}  // namespace hone::train
