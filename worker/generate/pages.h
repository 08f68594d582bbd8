// Who has which pages of a cache. The pages' content is the layers' own.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace hone::train {

// It must outlive its lists.
class PagePool {
 public:
  std::int64_t in_use() const { return made() - std::ssize(free_); }
  // No page has a number as high.
  std::int64_t made() const { return std::ssize(holders_); }

 private:
  friend class PageList;

  std::int32_t take();

  std::vector<std::int32_t> holders_;
  std::vector<std::int32_t> free_;
};

// The pages of one sequence's first tokens. A copy shares them, and a page is free as soon as no
// list has it.
class PageList {
 public:
  // Rows of the cache, as models::CachedPass::Pages has them.
  struct Writes {
    std::vector<std::int32_t> rows;
    std::vector<std::int32_t> copied;
    std::vector<std::int32_t> copies;
  };

  explicit PageList(PagePool& pool) : pool_(&pool) {}
  PageList(const PageList& other);
  PageList(PageList&& other) noexcept;
  PageList& operator=(PageList other) noexcept;
  ~PageList() { shorten(0); }

  std::int64_t length() const { return length_; }
  std::span<const std::int32_t> pages() const { return pages_; }

  // How many more pages it takes to have that length.
  std::int64_t pages_to_reach(std::int64_t length) const;
  // If others have its last page too, it goes on in a copy of that.
  void lengthen(std::int64_t length, Writes& writes);
  void shorten(std::int64_t length);

 private:
  bool shares_open_page() const;

  PagePool* pool_;
  std::vector<std::int32_t> pages_;
  std::int64_t length_ = 0;
};

}  // namespace hone::train
