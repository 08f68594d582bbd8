#pragma once

#include <future>
#include <map>

#include "data/examples/token_file.h"
#include "data/images/pack.h"
#include "data/images/processor.h"

namespace hone::data {

// From an image's first token to just after its last.
struct ImageSpan {
  std::int32_t number;
  std::int64_t begin;
  std::int64_t end;
  arch::ImageLayout layout;
};

// The images that a job's examples have by their numbers: those of its preparation, and any that
// its chats bring. Threads may share it while none adds or removes one.
class JobImages {
 public:
  // Without a `vision` it has none.
  JobImages(const fs::path& prepared, const std::optional<arch::Vision>& vision);

  bool is_empty() const { return pack_.size() == 0 && brought_.empty(); }
  // Refuses settings that Hone lacks.
  const ImageProcessor& processor() const { return processor_.get(); }
  // The ids do not begin or end within an image.
  std::vector<ImageSpan> spans_in(std::span<const std::int32_t> ids) const;
  // As ImageProcessor's.
  std::vector<Tiles> tiles_of(std::int32_t number) const;

  // Returns its number.
  std::int32_t add(std::string bytes, ImageSize size);
  void remove(std::int32_t number) { brought_.erase(number); }

 private:
  PackedImage at(std::int32_t number) const;

  ImagePack pack_;
  std::shared_future<ImageProcessor> processor_;
  std::map<std::int32_t, std::pair<std::string, ImageSize>> brought_;
};

}  // namespace hone::data
