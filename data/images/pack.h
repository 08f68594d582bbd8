// The images of a job's examples, each once, as a preparation leaves them for every attempt.
//
// The files follow each other as they are. Then come little-endian int64 values: for each image its
// length in bytes, its height and its width, and last the number of images.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "arch/layers/vision.h"
#include "common/base/files.h"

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
  bool is_empty() const { return numbers_.empty(); }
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
  std::int32_t size() const { return static_cast<std::int32_t>(images_.size()); }

 private:
  std::optional<MappedFile> file_;
  std::vector<PackedImage> images_;
};

}  // namespace hone::data
