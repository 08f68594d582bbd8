// Tilers that stretch the whole of an image to a size near its own shape. Their arithmetic is in
// the order of the processors', as a size is often the floor of nearly a whole number.
#include <cmath>

#include "common/base/limits.h"
#include "data/images/tilers.h"

namespace hone::data {
namespace {

using Layout = arch::ImageLayout;

std::int64_t whole(double value) { return static_cast<std::int64_t>(value); }

// Between the two passes, it has its own length one way and the new one the other.
void check_scaling(ImageSize image, ImageSize scaled) {
  if (std::max({scaled.area(), image.height * scaled.width, scaled.height * image.width}) >
      limits::kImagePixels)
    refuse("scaled to {} × {} it would take more than the limit of {} pixels", scaled.width,
           scaled.height, limits::kImagePixels);
}

std::int64_t read_edge(Fields& settings, const char* key, const char* edge, std::int64_t usual) {
  const std::int64_t value =
      Fields(settings.get(key, Json::object()), fmt::format("{}: {}", settings.source(), key))
          .get(edge, usual);
  if (value < 1) refuse("{}: {} cannot be {}", settings.source(), edge, value);
  return value;
}

// The settings may repeat the model's sizes.
void check_token_side(std::int64_t patch, std::int64_t cell, const arch::Vision& vision) {
  if (cell < 1 || vision.tile_size % cell != 0 || vision.tile_size / cell != patch)
    refuse("the image processor's patches do not give the tower's {0} × {0} pixels a token",
           vision.tile_size);
}

class SplitTiles final : public Tiler {
 public:
  SplitTiles(Fields& settings, const arch::Vision& vision, Filter filter)
      : filter_(filter),
        tile_(vision.tile_size),
        tokens_(vision.tokens_a_tile),
        longest_(read_edge(settings, "size", "longest_edge", 1456)),
        splits_(settings.get("do_image_splitting", true)) {
    if (read_edge(settings, "max_image_size", "longest_edge", 364) != tile_)
      refuse("the image processor's max_image_size is not the tower's {} pixels", tile_);
    if (longest_ > kLongest) refuse("an image's longest edge cannot be more than {}", kLongest);
  }

  Layout layout_of(ImageSize image) const override {
    const ImageSize scaled = first_size(image);
    check_scaling(image, scaled);
    Layout layout{.image = image, .tile = {tile_, tile_}};
    const auto tiles_over = [&](std::int64_t length) {
      return std::max<std::int64_t>((length + tile_ - 1) / tile_, 1);
    };
    const double ratio = static_cast<double>(scaled.width) / scaled.height;
    ImageSize tiling{tiles_over(scaled.height), tiles_over(scaled.width)};
    if (scaled.width >= scaled.height) {
      tiling.height = tiles_over(whole(tiling.width * tile_ / ratio));
    } else {
      tiling.width = tiles_over(whole(tiling.height * tile_ * ratio));
    }
    if (splits_ && tiling.area() > 1) layout.tiling = tiling;
    layout.runs = layout.tiles = 1 + layout.tiling.area();
    layout.tokens = layout.tiles * tokens_;
    return layout;
  }

  Tiles tiles_of(const Image& image, const Layout& layout, std::size_t /*tower*/) const override {
    Image scaled = resample(image, first_size(image.size), filter_);
    Tiles tiles;
    if (layout.tiles > 1) {
      scaled =
          resample(scaled, {layout.tiling.height * tile_, layout.tiling.width * tile_}, filter_);
      cut_into_tiles(scaled, tile_, tiles);
    }
    cut_into_tiles(resample(scaled, layout.tile, filter_), tile_, tiles);
    return tiles;
  }

 private:
  static constexpr std::int64_t kLongest = 4096;

  // Even a small image is scaled to the longest edge. Its other side is made even.
  ImageSize first_size(ImageSize image) const {
    const double ratio = static_cast<double>(image.width) / image.height;
    const bool is_wide = image.width >= image.height;
    const std::int64_t other = whole(is_wide ? longest_ / ratio : longest_ * ratio);
    const std::int64_t even = std::max<std::int64_t>(other + other % 2, 1);
    return is_wide ? ImageSize{even, longest_} : ImageSize{longest_, even};
  }

  Filter filter_;
  std::int64_t tile_;
  std::int64_t tokens_;
  std::int64_t longest_;
  bool splits_;
};

// An image is one tile, of whole squares that each become a token.
class NativeTile : public Tiler {
 public:
  NativeTile(const arch::Vision& vision, Filter filter)
      : filter_(filter), side_(vision.tile_size), longest_(vision.longest_side) {}

  Layout layout_of(ImageSize image) const override {
    const ImageSize grid = grid_of(image, static_cast<double>(side_));
    const ImageSize tile{grid.height * side_, grid.width * side_};
    check_scaling(image, tile);
    if (std::max(tile.height, tile.width) > longest_)
      refuse("scaled to {} × {} it is longer than the tower has positions for", tile.width,
             tile.height);
    return {.image = image, .tile = tile, .tokens = grid.area(), .grid = grid, .is_native = true};
  }

  Tiles tiles_of(const Image& image, const Layout& layout, std::size_t /*tower*/) const override {
    return resample(image, layout.tile, filter_).rgb;
  }

 private:
  // In squares of that side.
  virtual ImageSize grid_of(ImageSize image, double side) const = 0;

  Filter filter_;
  std::int64_t side_;
  std::int64_t longest_;
};

class WithinArea final : public NativeTile {
 public:
  WithinArea(Fields& settings, const arch::Vision& vision, Filter filter)
      : NativeTile(vision, filter),
        least_(settings.get("min_pixels", read_edge(settings, "size", "shortest_edge", 3136))),
        most_(settings.get("max_pixels", read_edge(settings, "size", "longest_edge", 1'003'520))) {
    check_token_side(settings.get("patch_size", 14), settings.get("merge_size", 2), vision);
    if (least_ < 1 || least_ > most_ || least_ > limits::kImagePixels)
      refuse("an image cannot have at least {} pixels (min_pixels) and at most {} (max_pixels)",
             least_, most_);
  }

 private:
  ImageSize grid_of(ImageSize image, double side) const override {
    constexpr std::int64_t kMostRatio = 200;
    const auto [height, width] = image;
    if (std::max(height, width) > kMostRatio * std::min(height, width))
      refuse("at {} × {}, one side is more than {} times the other", width, height, kMostRatio);
    const ImageSize nearest{std::lrint(height / side), std::lrint(width / side)};
    const auto area = static_cast<double>(image.area());
    if (nearest.area() * side * side > most_) {
      const double shrink = std::sqrt(area / most_);
      return {std::max<std::int64_t>(whole(height / shrink / side), 1),
              std::max<std::int64_t>(whole(width / shrink / side), 1)};
    }
    if (nearest.area() * side * side >= least_) return nearest;
    const double growth = std::sqrt(least_ / area);
    return {whole(std::ceil(height * growth / side)), whole(std::ceil(width * growth / side))};
  }

  std::int64_t least_;
  std::int64_t most_;
};

class WithinBudget final : public NativeTile {
 public:
  WithinBudget(Fields& settings, const arch::Vision& vision, Filter filter)
      : NativeTile(vision, filter), tokens_(settings.get("max_soft_tokens", 280L)) {
    constexpr std::array kBudgets = {70, 140, 280, 560, 1120};
    check_token_side(settings.get("patch_size", 16), settings.get("pooling_kernel_size", 3),
                     vision);
    if (std::ranges::count(kBudgets, tokens_) == 0)
      refuse("max_soft_tokens must be one of {}, got {}", fmt::join(kBudgets, ", "), tokens_);
  }

 private:
  ImageSize grid_of(ImageSize image, double side) const override {
    const auto [height, width] = image;
    const double scale = std::sqrt(tokens_ * side * side / image.area());
    const ImageSize grid{whole(scale * height / side), whole(scale * width / side)};
    if (grid.height == 0) return {1, std::min(width / height, tokens_)};
    return grid.width == 0 ? ImageSize{std::min(height / width, tokens_), 1} : grid;
  }

  std::int64_t tokens_;
};

}  // namespace

std::unique_ptr<Tiler> split_tiles(Fields& settings, const arch::Vision& vision, Filter filter) {
  return std::make_unique<SplitTiles>(settings, vision, filter);
}

std::unique_ptr<Tiler> within_area(Fields& settings, const arch::Vision& vision, Filter filter) {
  return std::make_unique<WithinArea>(settings, vision, filter);
}

std::unique_ptr<Tiler> within_budget(Fields& settings, const arch::Vision& vision, Filter filter) {
  return std::make_unique<WithinBudget>(settings, vision, filter);
}

}  // namespace hone::data
