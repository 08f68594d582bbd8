#pragma once

#include <atomic>
#include <deque>
#include <future>
#include <map>

#include "data/images/processor.h"
#include "data/rows/image_references.h"

namespace hone::data {

struct RowImage {
  ImageReference reference;
  // These are the loader's.
  std::string_view uploaded;
  std::string sha256;
  arch::ImageLayout layout;

  std::string_view bytes() const { return reference.path.empty() ? reference.bytes : uploaded; }
};

// Finds the images of rows, and checks them. Safe to share between threads.
class ImageLoader {
 public:
  // `uploads` is the folder with the files that paths name.
  ImageLoader(const arch::Vision& vision, Json settings, const std::optional<fs::path>& uploads);

  // Refuses a bad image, without saying where the row is. `file_sha256` is that of the row's file,
  // if it has one.
  std::vector<RowImage> load(std::vector<ImageReference> references,
                             std::string_view file_sha256) const;
  // For any image, even a bad one.
  bool was_asked() const { return was_asked_; }
  bool has_read_a_path() const { return has_read_a_path_; }

 private:
  void add_uploads(const fs::path& folder);
  void load(RowImage& image, std::string_view file_sha256) const;

  // Made for the first image.
  std::shared_future<ImageProcessor> processor_;
  std::deque<MappedFile> files_;
  std::map<std::string, std::string_view> uploads_;
  mutable std::atomic<bool> was_asked_ = false;
  mutable std::atomic<bool> has_read_a_path_ = false;
};

}  // namespace hone::data
