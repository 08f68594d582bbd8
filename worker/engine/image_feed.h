#pragma once

#include <future>
#include <list>
#include <map>

#include "common/tasks/task.h"
#include "data/images/pack.h"
#include "data/images/processor.h"
#include "worker/model/model.h"

namespace hone::train {

// Brings a job's images to the model: decoded ahead on other threads, or as the features that a
// frozen tower has made of them before. The model must outlive it.
class ImageFeed {
 public:
  // Of the images that it has given. The rest were decoded while the model waited.
  struct Counts {
    std::int64_t all = 0;
    std::int64_t decoded_ahead = 0;
    std::int64_t cached = 0;
  };

  // For a job without images.
  explicit ImageFeed(const models::Model& model) : model_(model), pack_(fs::path()) {}
  ImageFeed(const Task& task, const models::Model& model);

  const data::ImagePack& pack() const { return pack_; }
  const Counts& counts() const { return counts_; }

  void limit_cache(std::int64_t bytes) { room_ = std::min(room_, bytes); }

  // Begins to decode the images of these examples, and forgets those of any that it was told of
  // before the last time.
  void expect(data::Examples examples);
  // For the ids of some images' tokens.
  std::vector<models::ImageInput> images_for(std::span<const std::int32_t> ids);

 private:
  using Tiles = std::vector<std::uint8_t>;
  using Decoding = std::map<std::int32_t, std::shared_future<Tiles>>;

  Tiles decode(std::int32_t number) const;
  at::Tensor send(const Tiles& tiles) const;
  void keep(std::int32_t number, const at::Tensor& features);

  const models::Model& model_;
  data::ImagePack pack_;
  std::optional<data::ImageProcessor> processor_;
  // What each byte of each colour becomes.
  at::Tensor normalised_;
  int threads_ = 1;

  // On the host. Once it is full it stays as it is, since every epoch has another order.
  std::map<std::int32_t, at::Tensor> features_;
  std::int64_t room_ = 0;
  // Otherwise only an evaluation's images come again.
  bool repeats_steps_ = false;
  Counts counts_;

  Decoding earlier_;
  Decoding latest_;
  // Last, so that they end first.
  std::list<std::future<void>> decoders_;
};

}  // namespace hone::train
