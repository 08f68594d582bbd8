#include "worker/engine/image_tables.h"

#include "worker/ops/transfer.h"

namespace hone::train {
namespace {

using Axes = std::array<std::vector<std::int32_t>, 3>;

// An image's tokens share the time at which it begins, and add their row and their column to that.
// The text goes on after the greatest of those.
void add_axis_positions(std::span<const data::ImageSpan> images, std::int64_t first,
                        std::int64_t count, Axes& axes) {
  std::int64_t saved = 0;
  for (std::int64_t place = first; place < first + count; ++place) {
    for (; !images.empty() && images.front().end <= place; images = images.subspan(1)) {
      const arch::ImageSize grid = images.front().layout.grid;
      saved += grid.area() - std::max(grid.height, grid.width);
    }
    std::array position = {place, place, place};
    if (!images.empty() && images.front().begin <= place) {
      const std::int64_t begin = images.front().begin;
      const std::int64_t width = images.front().layout.grid.width;
      position = {begin, begin + (place - begin) / width, begin + (place - begin) % width};
    }
    for (std::size_t axis = 0; axis < axes.size(); ++axis)
      axes[axis].push_back(static_cast<std::int32_t>(position[axis] - saved));
  }
}

}  // namespace

void ImageTables::add(std::span<const std::int32_t> ids, std::int64_t first, std::int64_t count,
                      const std::function<std::int32_t(std::int64_t)>& key_row) {
  Part& part = parts_.emplace_back(ids, first, count);
  for (std::int64_t place = first; place < std::min(first + count, std::ssize(ids)); ++place) {
    if (!data::is_image_id(ids[place])) continue;
    image_rows_.push_back(static_cast<std::int32_t>(tokens_ + place - first));
    while (std::ssize(part.key_rows) <= place)
      part.key_rows.push_back(key_row(std::ssize(part.key_rows)));
  }
  tokens_ += static_cast<std::int32_t>(count);
}

void ImageTables::fill(models::Batch& batch, const Engine& engine) const {
  bool has_axes = false;
  bool sees_ahead = false;
  arch::for_each_op<arch::Attention>(engine.model.architecture().decoder(),
                                     [&](const arch::Attention& layer) {
                                       has_axes |= layer.rope && !layer.rope->axes.empty();
                                       sees_ahead |= layer.image_sight != arch::ImageSight::kCausal;
                                     });
  if (engine.images.all().is_empty() || (image_rows_.empty() && !has_axes)) return;

  std::vector<data::ImageSpan> own;
  Axes axes;
  std::vector<std::int32_t> key_rows;
  std::vector<std::int32_t> query_bounds = {0};
  std::vector<std::int32_t> key_bounds = {0};
  for (const Part& part : parts_) {
    const std::vector<data::ImageSpan> images = engine.images.all().spans_in(part.ids);
    if (has_axes) add_axis_positions(images, part.first, part.count, axes);
    for (const data::ImageSpan& image : images) {
      if (image.begin < part.first || image.begin >= part.first + part.count) continue;
      own.push_back(image);
      if (!sees_ahead) continue;
      key_rows.insert(key_rows.end(), part.key_rows.begin(), part.key_rows.begin() + image.end);
      batch.image_sequences.query_lengths.push_back(image.end - image.begin);
      batch.image_sequences.key_lengths.push_back(image.end);
      query_bounds.push_back(
          static_cast<std::int32_t>(query_bounds.back() + image.end - image.begin));
      key_bounds.push_back(static_cast<std::int32_t>(key_rows.size()));
    }
  }
  for (const auto& axis : axes | std::views::drop(1))
    axes.front().insert(axes.front().end(), axis.begin(), axis.end());
  const ops::Tensors sent = ops::send_together(
      {image_rows_, axes.front(), key_rows, query_bounds, key_bounds}, engine.model.device());
  if (has_axes) batch.axis_positions = sent[1].view({std::ssize(axes), -1});
  if (own.empty()) return;
  batch.images = engine.images.inputs_for(own);
  batch.image_rows = sent[0].to(at::kLong);
  if (sees_ahead) batch.image_key_rows = sent[2];
  batch.image_sequences.query_bounds = sent[3];
  batch.image_sequences.key_bounds = sent[4];
}

}  // namespace hone::train
