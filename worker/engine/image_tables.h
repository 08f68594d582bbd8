#pragma once

#include "worker/engine/engine.h"

namespace hone::train {

// Works out what a batch says of its images: which they are, what their tokens see, and the
// positions that they give the text.
class ImageTables {
 public:
  // The batch's next tokens are `count` of a sequence, from `first` on. `ids` are its first ones,
  // with all of its images, and must outlive this. `key_row` gives the row of a token's keys.
  void add(std::span<const std::int32_t> ids, std::int64_t first, std::int64_t count,
           const std::function<std::int32_t(std::int64_t)>& key_row);

  void fill(models::Batch& batch, const Engine& engine) const;

 private:
  struct Part {
    std::span<const std::int32_t> ids;
    std::int64_t first;
    std::int64_t count;
    // Up to the last of those tokens that is an image's.
    std::vector<std::int32_t> key_rows;
  };

  std::vector<Part> parts_;
  std::vector<std::int32_t> image_rows_;
  std::int32_t tokens_ = 0;
};

}  // namespace hone::train
