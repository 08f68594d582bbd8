#include "worker/engine/image_feed.h"

#include <bit>

#include "common/base/progress.h"
#include "common/spec/resolve.h"
#include "data/prepare/report.h"
#include "worker/ops/off_device.h"
#include "worker/ops/transfer.h"

namespace hone::train {
namespace {

using namespace std::chrono_literals;
using at::Tensor;

constexpr int kMostDecoders = 8;
// Of one call of `expect`. The images beyond it are decoded when they are needed.
constexpr std::int64_t kMostBytesAhead = std::int64_t{1} << 30;

Tensor empty_on_host(at::IntArrayRef shape, at::ScalarType dtype, at::Device device) {
  const ops::OffDevice on_the_host;
  return ops::host_buffer(shape, dtype, device);
}

}  // namespace

ImageFeed::ImageFeed(const Task& task, const models::Model& model)
    : model_(model),
      pack_(data::images_path(task.prepared_dir())),
      threads_(std::min(task.threads(), kMostDecoders)) {
  if (task.job().summary().tiles_per_token() == 0) return;
  processor_.emplace(data::read_image_settings(data::text_files_path(task.prepared_dir())),
                     *model.architecture().vision);
  const Tensor bytes =
      (at::arange(256, at::kDouble) * processor_->scale()).to(at::kFloat).unsqueeze(1);
  normalised_ = ((bytes - at::tensor(at::ArrayRef(processor_->mean()))) /
                 at::tensor(at::ArrayRef(processor_->deviation())))
                    .to(model.device(), model.dtype());

  const v1::Job& job = task.job();
  repeats_steps_ = job.summary().total_steps() > job.summary().steps_per_epoch();
  const bool sees_them_again = repeats_steps_ || spec::validates(job.spec());
  if (sees_them_again && !model.parameters().trains(arch::Role::kTower))
    room_ = task.feature_cache_bytes();
}

ImageFeed::Tiles ImageFeed::decode(std::int32_t number) const {
  note_progress();
  return processor_->tiles_of(data::decode_image(pack_.at(number).bytes));
}

void ImageFeed::expect(data::Examples examples) {
  if (!processor_) return;
  decoders_.remove_if(
      [](const auto& decoder) { return decoder.wait_for(0s) == std::future_status::ready; });
  earlier_ = std::exchange(latest_, {});
  const arch::Vision& vision = *model_.architecture().vision;
  std::vector<std::vector<std::packaged_task<Tiles()>>> shares(threads_);
  std::int64_t bytes = 0;
  for (const data::Example& example : examples) {
    for (const std::int32_t number : pack_.images_in(example.ids, vision)) {
      if (features_.contains(number) || latest_.contains(number) || bytes > kMostBytesAhead)
        continue;
      bytes += vision.tiles_of(pack_.at(number).size) * 3 * vision.tile_size * vision.tile_size;
      auto& share = shares[latest_.size() % threads_];
      latest_[number] =
          earlier_.contains(number)
              ? earlier_.at(number)
              : share.emplace_back([this, number] { return decode(number); }).get_future().share();
    }
  }
  for (auto& share : shares) {
    if (share.empty()) continue;
    decoders_.push_back(std::async(std::launch::async, [tasks = std::move(share)]() mutable {
      for (auto& task : tasks) std::exchange(task, {})();
    }));
  }
}

Tensor ImageFeed::send(const Tiles& tiles) const {
  const std::int64_t side = model_.architecture().vision->tile_size;
  const Tensor bytes = empty_on_host({std::ssize(tiles) / 3, 3}, at::kByte, model_.device());
  std::ranges::copy(tiles, bytes.data_ptr<std::uint8_t>());
  return normalised_.gather(0, bytes.to(model_.device(), /*non_blocking=*/true).to(at::kLong))
      .view({-1, side, side, 3});
}

// Its copies to the host and back are on the stream of the work, so the host waits for neither.
void ImageFeed::keep(std::int32_t number, const Tensor& features) {
  // Pinned memory comes in powers of two.
  const auto bytes = static_cast<std::int64_t>(
      features.is_cpu() ? features.nbytes() : std::bit_ceil(features.nbytes()));
  if (bytes > room_ || features_.contains(number)) return;
  room_ -= bytes;
  features_[number] = empty_on_host(features.sizes(), features.scalar_type(), features.device())
                          .copy_(features, /*non_blocking=*/true);
}

std::vector<models::ImageInput> ImageFeed::images_for(std::span<const std::int32_t> ids) {
  std::vector<models::ImageInput> images;
  if (ids.empty()) return images;
  for (const std::int32_t number : pack_.images_in(ids, *model_.architecture().vision)) {
    models::ImageInput& image = images.emplace_back(pack_.at(number).size);
    ++counts_.all;
    if (const auto cached = features_.find(number); cached != features_.end()) {
      image.features = cached->second.to(model_.device(), /*non_blocking=*/true);
      ++counts_.cached;
      continue;
    }
    const Decoding& ahead = earlier_.contains(number) ? earlier_ : latest_;
    if (ahead.contains(number)) {
      image.tiles = send(ahead.at(number).get());
      ++counts_.decoded_ahead;
    } else {
      image.tiles = send(decode(number));
    }
    if (room_ > 0 && (repeats_steps_ || !at::GradMode::is_enabled()))
      image.keep = std::bind_front(&ImageFeed::keep, this, number);
  }
  return images;
}

}  // namespace hone::train
