// The images of a job's examples, each once, as a preparation leaves them for every attempt.
//
// The files follow each other as they are. Then come little-endian int64 values: for each image its
// length in bytes, its height and its width, and last the number of images.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "arch/layers/vision.h"
#include "common/base/files.h"
#include "data/examples/token_file.h"

namespace hone::data {

struct PackedImage {
  std::string_view bytes;
  arch::ImageSize size;
};

inline fs::path images_path(const fs::path& prepared) { return prepared / "images.pack"; }

class ImagePackWriter {
 public:
  explicit ImagePackWriter(fs::path path) : path_(std::move(path)) {}

  // Returns its number, which an earlier image with the same hash already has.
  std::int32_t add(const PackedImage& image, const std::string& sha256);
  // Must be called after the last image. Without any, there is no file.
  void finish();

 private:
  fs::path path_;
  std::optional<File> file_;
  std::map<std::string, std::int32_t> numbers_;
  std::vector<std::int64_t> table_;
};

// Maps the file, if there is one; its views are valid while it lives.
class ImagePack {
 public:
  explicit ImagePack(const fs::path& path);

  const PackedImage& at(std::int32_t number) const { return images_.at(number); }
  // The numbers of the images among some tokens, in their order.
  std::vector<std::int32_t> images_in(std::span<const std::int32_t> ids,
                                      const arch::Vision& vision) const;
  // What the tower reads of the examples.
  std::int64_t count_tiles(Examples examples, const std::optional<arch::Vision>& vision) const;

 private:
  std::optional<MappedFile> file_;
  std::vector<PackedImage> images_;
};

}  // namespace hone::data
