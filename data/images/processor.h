#pragma once

#include <array>
#include <optional>

#include "common/base/files.h"
#include "common/base/json.h"
#include "data/images/resample.h"

namespace hone::data {

// What a model's image processor does in transformers. Safe to share between threads.
class ImageProcessor {
 public:
  // Refuses settings that Hone lacks, or that do not give the tower's tiles.
  ImageProcessor(const Json& settings, arch::Vision vision);

  // Refuses an image that `tiles_of` would.
  void check(ImageSize size) const;
  // [tiles, side, side, 3]
  std::vector<std::uint8_t> tiles_of(Image image) const;

  // The tower reads (byte × scale − mean) / deviation.
  float scale() const { return scale_; }
  const std::array<float, 3>& mean() const { return mean_; }
  const std::array<float, 3>& deviation() const { return deviation_; }

 private:
  void read_sizes(Fields& fields, bool is_siglip);
  std::vector<std::uint8_t> tiles_of_canvas(const Image& image) const;

  arch::Vision vision_;
  ImageSize tile_;
  Filter filter_;
  // The one length if the image keeps its shape, and else both.
  std::optional<std::int64_t> shortest_edge_;
  ImageSize scaled_{};
  std::optional<std::array<std::uint8_t, 3>> padding_;
  float scale_ = 1;
  std::array<float, 3> mean_ = {0, 0, 0};
  std::array<float, 3> deviation_ = {1, 1, 1};
};

// A folder's, as transformers 4 or 5 stores them; empty if it has none.
Json read_image_settings(const fs::path& folder);
void write_image_settings(const fs::path& folder, const Json& settings);
// Under a job's image_aspect_ratio, which may be empty.
Json with_aspect_ratio(Json settings, const std::string& ratio, const arch::Vision& vision);

}  // namespace hone::data
