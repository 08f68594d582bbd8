#pragma once

#include "common/base/files.h"
#include "data/images/tilers.h"
#include "hone/v1/job.pb.h"

namespace hone::data {

// What a model's image processor does in transformers. Safe to share between threads.
class ImageProcessor {
 public:
  // A tower reads (byte × scale − mean) / deviation.
  struct Normalisation {
    float scale = 1;
    arch::Colour mean = {0, 0, 0};
    arch::Colour deviation = {1, 1, 1};
  };

  // Refuses settings that Hone lacks, or that do not give the tower's tiles.
  ImageProcessor(const Json& settings, const arch::Vision& vision);

  // Refuses an image that `tiles_of` would.
  arch::ImageLayout layout_of(ImageSize size) const { return tiler_->layout_of(size); }
  // These two have an item for each tower.
  std::vector<Tiles> tiles_of(const Image& image) const;
  const std::vector<Normalisation>& normalisations() const { return normalisations_; }

 private:
  std::shared_ptr<const Tiler> tiler_;
  std::vector<Normalisation> normalisations_;
};

// A folder's, as transformers 4 or 5 stores them; empty if it has none.
Json read_image_settings(const fs::path& folder);
void write_image_settings(const fs::path& folder, const Json& settings);
// With the job's keys for images. Refuses one that is for another kind of model.
Json with_image_keys(Json settings, const v1::JobSpec& spec, const arch::Vision& vision);

}  // namespace hone::data
