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
constexpr std::size_t kMostIdleImages = 16;
// Of one call of `expect`. The images beyond it are decoded when they are needed.
constexpr std::int64_t kMostBytesAhead = std::int64_t{1} << 30;

Tensor empty_on_host(at::IntArrayRef shape, at::ScalarType dtype, at::Device device) {
  const ops::OffDevice on_the_host;
  return ops::host_buffer(shape, dtype, device);
}

// Pinned memory comes in powers of two.
std::int64_t bytes_on_host(const ops::Tensors& features, at::Device device) {
  std::size_t bytes = 0;
  for (const Tensor& own : features)
    bytes += device.is_cpu() ? own.nbytes() : std::bit_ceil(own.nbytes());
  return static_cast<std::int64_t>(bytes);
}

arch::ImageSize tile_of(const arch::Stack& tower, const arch::ImageLayout& layout) {
  const std::int64_t side = tower.patch_input().tile_size;
  return side > 0 ? arch::ImageSize{side, side} : layout.tile;
}

}  // namespace

ImageFeed::ImageFeed(const Task& task, const models::Model& model)
    : model_(model),
      images_(task.prepared_dir(), model.architecture().vision),
      threads_(std::min(task.threads(), kMostDecoders)) {
  if (!model.architecture().vision || model.parameters().trains(arch::Role::kTower)) return;
  const v1::Job& job = task.job();
  room_ = task.feature_cache_bytes();
  repeats_steps_ = job.summary().total_steps() > job.summary().steps_per_epoch();
  repeats_scoring_ = spec::trains(job.spec()) || job.kind() == v1::Job::CHAT;
  if (!repeats_steps_ && !images_.is_empty()) find_repeats(task);
}

void ImageFeed::find_repeats(const Task& task) {
  std::set<std::int32_t> seen;
  for (const spec::DataPart& part : spec::data_parts(task.job().spec())) {
    data::for_each_example(MappedFile(data::tokens_path(task.prepared_dir(), part.key)),
                           [&](const data::Example& example) {
                             for (const data::ImageSpan& image : images_.spans_in(example.ids)) {
                               if (!seen.insert(image.number).second)
                                 repeated_.insert(image.number);
                             }
                             return true;
                           });
  }
}

ImageFeed::Pixels ImageFeed::decode(std::int32_t number) const {
  note_progress();
  return images_.tiles_of(number);
}

void ImageFeed::expect(data::Examples examples) {
  if (images_.is_empty()) return;
  decoders_.remove_if(
      [](const auto& decoder) { return decoder.wait_for(0s) == std::future_status::ready; });
  earlier_ = std::exchange(latest_, {});
  std::vector<std::vector<std::packaged_task<Pixels()>>> shares(threads_);
  std::int64_t bytes = 0;
  for (const data::Example& example : examples) {
    for (const data::ImageSpan& image : images_.spans_in(example.ids)) {
      const std::int32_t number = image.number;
      if (features_.contains(number) || latest_.contains(number) || bytes > kMostBytesAhead)
        continue;
      for (const arch::Stack& stack : model_.architecture().stacks) {
        if (stack.role == arch::Role::kTower)
          bytes += 3 * image.layout.tiles * tile_of(stack, image.layout).area();
      }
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

ops::Tensors ImageFeed::send(const Pixels& pixels, const arch::ImageLayout& layout) {
  for (const auto& [scale, mean, deviation] :
       images_.processor().normalisations() | std::views::drop(normalised_.size())) {
    const Tensor bytes = (at::arange(256, at::kDouble) * scale).to(at::kFloat).unsqueeze(1);
    const Tensor values = (bytes - at::tensor(at::ArrayRef(mean)).to(at::kFloat)) /
                          at::tensor(at::ArrayRef(deviation)).to(at::kFloat);
    normalised_.push_back(empty_on_host(values.sizes(), model_.dtype(), model_.device())
                              .copy_(values)
                              .to(model_.device(), /*non_blocking=*/true));
  }
  ops::Tensors sent;
  for (std::size_t tower = 0; tower < pixels.size(); ++tower) {
    const auto [height, width] = tile_of(model_.architecture().stacks[tower], layout);
    const Tensor bytes =
        empty_on_host({std::ssize(pixels[tower]) / 3, 3}, at::kByte, model_.device());
    std::ranges::copy(pixels[tower], bytes.data_ptr<std::uint8_t>());
    sent.push_back(normalised_[tower]
                       .gather(0, bytes.to(model_.device(), /*non_blocking=*/true).to(at::kLong))
                       .view({-1, height, width, 3}));
  }
  return sent;
}

// Its copies to the host and back are on the stream of the work, so the host waits for neither.
void ImageFeed::keep(std::int32_t number, const ops::Tensors& features) {
  const std::int64_t bytes = bytes_on_host(features, model_.device());
  if (bytes > room_ || features_.contains(number)) return;
  room_ -= bytes;
  for (const Tensor& own : features)
    features_[number].push_back(empty_on_host(own.sizes(), own.scalar_type(), own.device())
                                    .copy_(own, /*non_blocking=*/true));
}

std::vector<models::ImageInput> ImageFeed::inputs_for(const std::vector<data::ImageSpan>& spans) {
  std::vector<models::ImageInput> images;
  std::set<std::int32_t> given;
  for (const auto& [number, begin, end, layout] : spans) {
    models::ImageInput& image = images.emplace_back(number, layout);
    ++counts_.all;
    if (!given.insert(number).second) {
      ++counts_.cached;
    } else if (const auto cached = features_.find(number); cached != features_.end()) {
      for (const Tensor& own : cached->second)
        image.features.push_back(own.to(model_.device(), /*non_blocking=*/true));
      ++counts_.cached;
    } else {
      const Decoding& ahead = earlier_.contains(number) ? earlier_ : latest_;
      counts_.decoded_ahead += ahead.contains(number) ? 1 : 0;
      image.tiles = ahead.contains(number) ? send(ahead.at(number).get(), layout)
                                           : send(decode(number), layout);
      if (repeats_steps_ || repeated_.contains(number) ||
          (repeats_scoring_ && !at::GradMode::is_enabled()))
        image.keep = std::bind_front(&ImageFeed::keep, this, number);
    }
  }
  return images;
}

ImageFeed::Held ImageFeed::hold(const data::RowImage& image) {
  const auto known = std::ranges::find(held_, image.sha256, &decltype(held_)::value_type::first);
  if (known != held_.end()) {
    held_.splice(held_.begin(), held_, known);
  } else {
    held_.emplace_front(image.sha256, std::make_shared<std::int32_t>(images_.add(
                                          std::string(image.bytes()), image.layout.image)));
  }
  Held held = held_.front().second;
  std::size_t idle = 0;
  held_.remove_if([&](const auto& entry) {
    if (entry.second.use_count() > 1 || ++idle <= kMostIdleImages) return false;
    images_.remove(*entry.second);
    if (const auto features = features_.extract(*entry.second))
      room_ += bytes_on_host(features.mapped(), model_.device());
    return true;
  });
  return held;
}

}  // namespace hone::train
