#include "data/images/processor.h"

#include <cmath>
#include <cstring>

#include "common/base/limits.h"

namespace hone::data {
namespace {

constexpr const char* kOwnFile = "preprocessor_config.json";
constexpr const char* kSharedFile = "processor_config.json";
constexpr const char* kTypeKey = "image_processor_type";
constexpr std::int64_t kUsualSide = 224;

using Colour = std::array<double, 3>;

// Without the ending, which tells only its age or its library.
std::string family_of(Fields& fields) {
  const auto type = fields.get(kTypeKey, fields.get<std::string>("feature_extractor_type", "CLIP"));
  return type.substr(0, std::min(type.find("ImageProcessor"), type.find("FeatureExtractor")));
}

Colour read_colour(Fields& fields, const char* key, const Colour& usual) {
  if (!fields.get(key, Json()).is_number()) return fields.get(key, usual);
  const auto value = fields.require<double>(key);
  return {value, value, value};
}

Colour mean_of(Fields& fields) {
  return read_colour(fields, "image_mean",
                     family_of(fields) == "Siglip" ? Colour{0.5, 0.5, 0.5}
                                                   : Colour{0.48145466, 0.4578275, 0.40821073});
}

Colour deviation_of(Fields& fields) {
  return read_colour(fields, "image_std",
                     family_of(fields) == "Siglip" ? Colour{0.5, 0.5, 0.5}
                                                   : Colour{0.26862954, 0.26130258, 0.27577711});
}

ImageSize read_extent(const Json& value, const std::string& source) {
  if (value.is_number_integer()) return {value, value};
  Fields fields(value, source);
  return {fields.require<std::int64_t>("height"), fields.require<std::int64_t>("width")};
}

ImageSize square_around(ImageSize size) {
  const std::int64_t side = std::max(size.height, size.width);
  return {side, side};
}

Image centred(const Image& image, ImageSize size, const std::array<std::uint8_t, 3>& colour) {
  Image canvas(size);
  for (std::size_t i = 0; i < canvas.rgb.size(); ++i) canvas.rgb[i] = colour[i % 3];
  const auto [height, width] = image.size;
  for (std::int64_t y = 0; y < height; ++y)
    std::memcpy(canvas.at(y + (size.height - height) / 2, (size.width - width) / 2), image.at(y),
                3 * width);
  return canvas;
}

}  // namespace

ImageProcessor::ImageProcessor(const Json& settings, arch::Vision vision)
    : vision_(std::move(vision)), tile_{vision_.tile_size, vision_.tile_size} {
  if (settings.empty()) refuse("the model has no {}, so it cannot be given images", kOwnFile);
  Fields fields(settings, "the image processor");
  const std::string family = family_of(fields);
  const bool suits = vision_.canvases.empty()
                         ? family == "CLIP" || family == "Siglip" || family == "Llava"
                         : family == "LlavaNext";
  if (!suits) refuse("an image processor of the kind {} is not supported for this model", family);
  filter_ = static_cast<Filter>(fields.get("resample", 3));
  if ((filter_ != Filter::kBicubic && filter_ != Filter::kBilinear) ||
      !fields.get("do_resize", true))
    refuse("the image processor must have do_resize, with resample 2 or 3");
  read_sizes(fields, family == "Siglip");

  const Colour mean = mean_of(fields);
  if (family == "Llava" && fields.get("do_pad", false))
    std::ranges::transform(mean, padding_.emplace().begin(),
                           [](double share) { return std::clamp(share, 0.0, 1.0) * 255; });
  if (fields.get("do_rescale", true)) scale_ = fields.get("rescale_factor", 1.0F / 255);
  if (!fields.get("do_normalize", true)) return;
  std::ranges::copy(mean, mean_.begin());
  std::ranges::copy(deviation_of(fields), deviation_.begin());
  if (std::ranges::min(deviation_) <= 0) refuse("the image processor's image_std must be above 0");
}

void ImageProcessor::read_sizes(Fields& fields, bool is_siglip) {
  const Json size = fields.get<Json>("size", kUsualSide);
  if (size.is_number_integer() && !is_siglip) shortest_edge_ = size;
  if (size.is_object()) {
    Fields edges(size, fields.source() + ": size");
    shortest_edge_ = edges.find<std::int64_t>("shortest_edge");
    if (edges.find<Json>("longest_edge"))
      refuse("{}: longest_edge is not supported", edges.source());
  }
  scaled_ = shortest_edge_ ? ImageSize{*shortest_edge_, *shortest_edge_}
                           : read_extent(size, fields.source() + ": size");

  const bool crops = fields.get("do_center_crop", !is_siglip);
  const ImageSize kept = crops ? read_extent(fields.get<Json>("crop_size", kUsualSide),
                                             fields.source() + ": crop_size")
                               : scaled_;
  const auto [least, most] = std::minmax(scaled_.height, scaled_.width);
  const bool gives_tiles =
      kept == tile_ &&
      (vision_.canvases.empty()
           ? least >= tile_.height && most <= 16 * tile_.height && (crops || !shortest_edge_)
           : scaled_ == tile_);
  if (!gives_tiles)
    refuse("the image processor's size and crop_size do not give the tower's {0} × {0} pixels",
           tile_.height);
  if (vision_.canvases.empty()) return;
  std::vector<ImageSize> canvases;
  for (const auto& [height, width] :
       fields.get<std::vector<std::pair<std::int64_t, std::int64_t>>>("image_grid_pinpoints", {}))
    canvases.push_back({height, width});
  if (!canvases.empty() && canvases != vision_.canvases)
    refuse("the image processor's image_grid_pinpoints are not those of config.json");
}

void ImageProcessor::check(ImageSize size) const {
  const std::int64_t side = square_around(size).height;
  // Between the two passes of scaling, it may have all of its rows and a tile's columns.
  if (side * (padding_ ? side : tile_.width) > limits::kImagePixels)
    refuse("with a side of {} it would take more than the limit of {} pixels", side,
           limits::kImagePixels);
}

std::vector<std::uint8_t> ImageProcessor::tiles_of(Image image) const {
  if (!vision_.canvases.empty()) return tiles_of_canvas(image);
  if (padding_) image = centred(image, square_around(image.size), *padding_);
  ImageSize scaled = scaled_;
  if (shortest_edge_) {
    const auto [height, width] = image.size;
    (height > width ? scaled.height : scaled.width) =
        *shortest_edge_ * std::max(height, width) / std::min(height, width);
  }
  return resample(image, scaled, tile_, filter_).rgb;
}

std::vector<std::uint8_t> ImageProcessor::tiles_of_canvas(const Image& image) const {
  const ImageSize size = vision_.canvas_for(image.size);
  const double down = static_cast<double>(size.height) / image.size.height;
  const double across = static_cast<double>(size.width) / image.size.width;
  ImageSize fitted = size;
  if (across < down) {
    fitted.height = std::min<std::int64_t>(std::ceil(image.size.height * across), size.height);
  } else {
    fitted.width = std::min<std::int64_t>(std::ceil(image.size.width * down), size.width);
  }
  const Image canvas = centred(resample(image, fitted, fitted, filter_), size, {0, 0, 0});

  std::vector<std::uint8_t> tiles = resample(image, tile_, tile_, filter_).rgb;
  for (std::int64_t top = 0; top < size.height; top += tile_.height) {
    for (std::int64_t left = 0; left < size.width; left += tile_.width) {
      for (std::int64_t y = top; y < top + tile_.height; ++y)
        std::copy_n(canvas.at(y, left), 3 * tile_.width, std::back_inserter(tiles));
    }
  }
  return tiles;
}

Json read_image_settings(const fs::path& folder) {
  return read_optional_json(folder / kSharedFile)
      .value("image_processor", read_optional_json(folder / kOwnFile));
}

void write_image_settings(const fs::path& folder, const Json& settings) {
  Json shared = read_optional_json(folder / kSharedFile);
  if (shared.erase("image_processor") > 0) write_json(folder / kSharedFile, shared);
  write_json(folder / kOwnFile, settings);
}

// Only LLaVA's own class pads, so it takes over what the others have as their defaults.
Json with_aspect_ratio(Json settings, const std::string& ratio, const arch::Vision& vision) {
  if (!ratio.empty() && (ratio == "anyres") == vision.canvases.empty())
    refuse("image_aspect_ratio: LLaVA-NeXT is always anyres, and LLaVA pad or square; got {}",
           ratio);
  if (ratio.empty() || ratio == "anyres" || settings.empty()) return settings;
  Fields fields(settings, "the image processor");
  settings.update({{kTypeKey, "LlavaImageProcessor"},
                   {"do_pad", ratio == "pad"},
                   {"do_center_crop", fields.get("do_center_crop", family_of(fields) != "Siglip")},
                   {"image_mean", mean_of(fields)},
                   {"image_std", deviation_of(fields)}});
  settings.erase("feature_extractor_type");
  return settings;
}

}  // namespace hone::data
