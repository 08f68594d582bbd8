// Tilers that crop or pad an image.
#include <cmath>
#include <cstring>
#include <numeric>

#include "common/base/limits.h"
#include "data/images/tilers.h"

namespace hone::data {
namespace {

using arch::ImageLayout;

constexpr std::int64_t kUsualSide = 224;

ImageSize read_extent(const Json& value, const std::string& source) {
  if (value.is_number_integer()) return {value, value};
  Fields fields(value, source);
  return {fields.require<std::int64_t>("height"), fields.require<std::int64_t>("width")};
}

ImageSize square_around(ImageSize size) {
  const std::int64_t side = std::max(size.height, size.width);
  return {side, side};
}

Image centred(const Image& image, ImageSize size, const arch::Colour& colour) {
  Image canvas(size);
  std::array<std::uint8_t, 3> bytes{};
  std::ranges::transform(colour, bytes.begin(),
                         [](double share) { return std::clamp(share, 0.0, 1.0) * 255; });
  for (std::size_t i = 0; i < canvas.rgb.size(); ++i) canvas.rgb[i] = bytes[i % 3];
  const auto [height, width] = image.size;
  for (std::int64_t y = 0; y < height; ++y)
    std::memcpy(canvas.at(y + (size.height - height) / 2, (size.width - width) / 2), image.at(y),
                3 * width);
  return canvas;
}

// Between the two passes of scaling, it may have all of its rows and a tile's columns.
void check_square(ImageSize image, std::int64_t columns) {
  const std::int64_t side = square_around(image).height;
  if (side * columns > limits::kImagePixels)
    refuse("with a side of {} it would take more than the limit of {} pixels", side,
           limits::kImagePixels);
}

// A processor's `size` and `crop_size`.
struct Scaling {
  Scaling(Fields& settings, const arch::Vision& vision, bool stretches) {
    const Json size = settings.get<Json>("size", kUsualSide);
    if (size.is_number_integer() && !stretches) shortest_edge = size;
    if (size.is_object()) {
      Fields edges(size, settings.source() + ": size");
      shortest_edge = edges.find<std::int64_t>("shortest_edge");
      if (edges.find<Json>("longest_edge"))
        refuse("{}: longest_edge is not supported", edges.source());
    }
    scaled = shortest_edge ? ImageSize{*shortest_edge, *shortest_edge}
                           : read_extent(size, settings.source() + ": size");
    const bool crops = settings.get("do_center_crop", !stretches);
    const ImageSize kept = crops ? read_extent(settings.get<Json>("crop_size", kUsualSide),
                                               settings.source() + ": crop_size")
                                 : scaled;
    const ImageSize tile{vision.tile_size, vision.tile_size};
    const auto [least, most] = std::minmax(scaled.height, scaled.width);
    const bool covers =
        least >= tile.height && most <= 16 * tile.height && (crops || !shortest_edge);
    if (kept != tile || !(vision.canvases.empty() ? covers : scaled == tile))
      refuse("the image processor's size and crop_size do not give the tower's {0} × {0} pixels",
             tile.height);
  }

  // The one length if the image keeps its shape, and else both.
  std::optional<std::int64_t> shortest_edge;
  ImageSize scaled;
};

class OneTile final : public Tiler {
 public:
  OneTile(Fields& settings, const arch::Vision& vision, const ProcessorTraits& traits)
      : scaling_(settings, vision, traits.stretches),
        traits_(traits),
        tile_{vision.tile_size, vision.tile_size},
        tokens_(vision.tokens_a_tile) {}

  ImageLayout layout_of(ImageSize image) const override {
    check_square(image, traits_.padding ? square_around(image).width : tile_.width);
    return {.image = image, .tile = tile_, .tokens = tokens_};
  }

  Tiles tiles_of(const Image& image, const ImageLayout& /*layout*/,
                 std::size_t /*tower*/) const override {
    return traits_.padding ? cropped(centred(image, square_around(image.size), *traits_.padding))
                           : cropped(image);
  }

 private:
  Tiles cropped(const Image& image) const {
    ImageSize scaled = scaling_.scaled;
    if (scaling_.shortest_edge) {
      const auto [height, width] = image.size;
      (height > width ? scaled.height : scaled.width) =
          *scaling_.shortest_edge * std::max(height, width) / std::min(height, width);
    }
    return resample(image, scaled, tile_, traits_.filter).rgb;
  }

  Scaling scaling_;
  ProcessorTraits traits_;
  ImageSize tile_;
  std::int64_t tokens_;
};

class CanvasTiles final : public Tiler {
 public:
  CanvasTiles(const arch::Vision& vision, Filter filter)
      : canvases_(vision.canvases),
        filter_(filter),
        tile_(vision.tile_size),
        side_(*arch::side_of(vision.tokens_a_tile)) {}

  // The rows of the canvas's features that show only padding get no tokens, nor do such columns.
  ImageLayout layout_of(ImageSize image) const override {
    check_square(image, tile_);
    const ImageSize canvas = canvas_for(image);
    const ImageSize tiling{canvas.height / tile_, canvas.width / tile_};
    const ImageSize grid{tiling.height * side_, tiling.width * side_};
    const bool is_wider = image.width * grid.height > grid.width * image.height;
    const double scale = is_wider ? static_cast<double>(grid.width) / image.width
                                  : static_cast<double>(grid.height) / image.height;
    const std::int64_t top = is_wider ? padding_of(grid.height, image.height * scale) : 0;
    const std::int64_t left = is_wider ? 0 : padding_of(grid.width, image.width * scale);

    std::vector<std::int32_t> rows(side_ * side_);
    std::iota(rows.begin(), rows.end(), 0);
    for (std::int64_t y = top; y < grid.height - top; ++y) {
      for (std::int64_t x = left; x < grid.width - left; ++x) {
        const std::int64_t tile = 1 + y / side_ * tiling.width + x / side_;
        rows.push_back(static_cast<std::int32_t>((tile * side_ + y % side_) * side_ + x % side_));
      }
      rows.push_back(ImageLayout::kNewline);
    }
    return {.image = image,
            .tile = {tile_, tile_},
            .tiles = 1 + tiling.area(),
            .tiling = tiling,
            .tokens = std::ssize(rows),
            .token_rows = rows};
  }

  Tiles tiles_of(const Image& image, const ImageLayout& layout,
                 std::size_t /*tower*/) const override {
    const ImageSize size{layout.tiling.height * tile_, layout.tiling.width * tile_};
    const double down = static_cast<double>(size.height) / image.size.height;
    const double across = static_cast<double>(size.width) / image.size.width;
    ImageSize fitted = size;
    if (across < down) {
      fitted.height = std::min<std::int64_t>(std::ceil(image.size.height * across), size.height);
    } else {
      fitted.width = std::min<std::int64_t>(std::ceil(image.size.width * down), size.width);
    }
    Tiles tiles = resample(image, layout.tile, filter_).rgb;
    cut_into_tiles(centred(resample(image, fitted, filter_), size, {0, 0, 0}), tile_, tiles);
    return tiles;
  }

 private:
  static std::int64_t padding_of(std::int64_t features, double covered) {
    return (features - static_cast<std::int64_t>(std::round(covered * 1e7) / 1e7)) / 2;
  }

  // The one that keeps the most pixels, and of those the smallest.
  ImageSize canvas_for(ImageSize image) const {
    const auto height = static_cast<double>(image.height);
    const auto width = static_cast<double>(image.width);
    return *std::ranges::min_element(canvases_, {}, [&](ImageSize canvas) {
      const double scale = std::min(canvas.width / width, canvas.height / height);
      const double kept =
          std::min(std::trunc(width * scale) * std::trunc(height * scale), width * height);
      return std::pair(-kept, canvas.area());
    });
  }

  std::vector<ImageSize> canvases_;
  Filter filter_;
  std::int64_t tile_;
  // Of a tile's features.
  std::int64_t side_;
};

class PaddedSquares final : public Tiler {
 public:
  explicit PaddedSquares(const arch::Vision& vision)
      : squares_(vision.squares), cells_(*arch::side_of(vision.tokens_a_tile)) {}

  ImageLayout layout_of(ImageSize image) const override {
    check_square(image, square_around(image).width);
    const auto [top, left] = arch::margins_of(image, cells_);
    std::vector<std::int32_t> rows;
    for (std::int64_t y = top; y < cells_ - top; ++y) {
      for (std::int64_t x = left; x < cells_ - left; ++x)
        rows.push_back(static_cast<std::int32_t>(y * cells_ + x));
      rows.push_back(ImageLayout::kNewline);
    }
    return {.image = image,
            .tile = {squares_.front().side, squares_.front().side},
            .tokens = std::ssize(rows),
            .grid = {cells_ - 2 * top, cells_ - 2 * left},
            .token_rows = rows};
  }

  Tiles tiles_of(const Image& image, const ImageLayout& /*layout*/,
                 std::size_t tower) const override {
    const arch::Vision::Square& square = squares_.at(tower);
    return resample(centred(image, square_around(image.size), square.padding),
                    {square.side, square.side}, Filter::kBicubic)
        .rgb;
  }

 private:
  std::vector<arch::Vision::Square> squares_;
  std::int64_t cells_;
};

}  // namespace

std::unique_ptr<Tiler> one_tile(Fields& settings, const arch::Vision& vision,
                                const ProcessorTraits& traits) {
  if (settings.get("do_pan_and_scan", false))
    refuse("the image processor's do_pan_and_scan is not supported");
  return std::make_unique<OneTile>(settings, vision, traits);
}

std::unique_ptr<Tiler> canvas_tiles(Fields& settings, const arch::Vision& vision,
                                    const ProcessorTraits& traits) {
  const Scaling is_one_tile(settings, vision, traits.stretches);
  std::vector<ImageSize> canvases;
  for (const auto& [height, width] :
       settings.get<std::vector<std::pair<std::int64_t, std::int64_t>>>("image_grid_pinpoints", {}))
    canvases.push_back({height, width});
  if (!canvases.empty() && canvases != vision.canvases)
    refuse("the image processor's image_grid_pinpoints are not those of config.json");
  return std::make_unique<CanvasTiles>(vision, traits.filter);
}

std::unique_ptr<Tiler> padded_squares(const arch::Vision& vision) {
  return std::make_unique<PaddedSquares>(vision);
}

void cut_into_tiles(const Image& image, std::int64_t side, Tiles& tiles) {
  for (std::int64_t top = 0; top < image.size.height; top += side) {
    for (std::int64_t left = 0; left < image.size.width; left += side) {
      for (std::int64_t y = top; y < top + side; ++y)
        tiles.insert(tiles.end(), image.at(y, left), image.at(y, left) + 3 * side);
    }
  }
}

}  // namespace hone::data
