#pragma once

#include <future>
#include <list>
#include <map>
#include <set>

#include "common/tasks/task.h"
#include "data/images/loader.h"
#include "data/prepare/job_images.h"
#include "worker/model/model.h"

namespace hone::train {

// Brings a job's images to the model: decoded ahead on other threads, or as the features that
// frozen towers have made of them before. The model must outlive it.
class ImageFeed {
 public:
  // Of the images that it has given. The rest were decoded while the model waited.
  struct Counts {
    std::int64_t all = 0;
    std::int64_t decoded_ahead = 0;
    std::int64_t cached = 0;
  };
  // The number of an image that a chat has brought. It is valid while any copy of this lives.
  using Held = std::shared_ptr<const std::int32_t>;

  // For a job without images.
  explicit ImageFeed(const models::Model& model) : model_(model), images_({}, std::nullopt) {}
  ImageFeed(const Task& task, const models::Model& model);

  const data::JobImages& all() const { return images_; }
  const Counts& counts() const { return counts_; }
  void limit_cache(std::int64_t bytes) { room_ = std::min(room_, bytes); }

  // Begins to decode the images of these examples, and forgets those of any that it was told of
  // before the last time.
  void expect(data::Examples examples);
  std::vector<models::ImageInput> inputs_for(const std::vector<data::ImageSpan>& spans);
  // The last few that nobody holds stay too, as a chat sends its images again with each turn.
  Held hold(const data::RowImage& image);

 private:
  using Pixels = std::vector<data::Tiles>;
  using Decoding = std::map<std::int32_t, std::shared_future<Pixels>>;

  void find_repeats(const Task& task);
  Pixels decode(std::int32_t number) const;
  ops::Tensors send(const Pixels& pixels, const arch::ImageLayout& layout);
  void keep(std::int32_t number, const ops::Tensors& features);

  const models::Model& model_;
  data::JobImages images_;
  // For each tower, what each byte of each colour becomes.
  ops::Tensors normalised_;
  int threads_ = 1;

  // On the host. Once it is full it stays as it is, since every epoch has another order.
  std::map<std::int32_t, ops::Tensors> features_;
  std::int64_t room_ = 0;
  // Whether every image may come again, in training and outside it; or else which do.
  bool repeats_steps_ = false;
  bool repeats_scoring_ = false;
  std::set<std::int32_t> repeated_;
  // By their hashes, and the latest first.
  std::list<std::pair<std::string, Held>> held_;
  Counts counts_;

  Decoding earlier_;
  Decoding latest_;
  // Last, so that they end first.
  std::list<std::future<void>> decoders_;
};

}  // namespace hone::train
