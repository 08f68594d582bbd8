#include "data/images/processor.h"

#include <tuple>

#include "common/spec/keys.h"

namespace hone::data {
namespace {

using arch::Colour;
using Tiling = arch::Vision::Tiling;

constexpr const char* kOwnFile = "preprocessor_config.json";
constexpr const char* kSharedFile = "processor_config.json";
constexpr const char* kTypeKey = "image_processor_type";

// A processor's settings, and the defaults of its class.
class ProcessorSettings : public Fields {
 public:
  ProcessorSettings(const Json& settings, const arch::Vision& vision)
      : Fields(settings, "the image processor") {
    const auto type = get(kTypeKey, get("feature_extractor_type", vision.processors.front()));
    // The ending tells only its age or its library.
    family_ = type.substr(0, std::min(type.find("ImageProcessor"), type.find("FeatureExtractor")));
    if (std::ranges::count(vision.processors, family_) == 0)
      refuse("an image processor of the kind {} is not supported for this model", family_);
    splits_ = vision.tiling == Tiling::kSplit;
  }

  bool stretches() const { return family_ == "Siglip" || family_ == "Gemma3"; }
  Colour mean() {
    return colour("image_mean", stretches() || splits_ ? arch::kHalves : arch::kClipMean);
  }
  Colour deviation() {
    return colour("image_std", stretches() || splits_ ? arch::kHalves : arch::kClipDeviation);
  }

  ProcessorTraits traits() {
    const int filter = get("resample", splits_ ? 1 : family_ == "Gemma3" ? 2 : 3);
    if (filter < 1 || filter > 3 || !get("do_resize", true))
      refuse("the image processor must have do_resize, with resample 1, 2 or 3");
    return {static_cast<Filter>(filter),
            family_ == "Llava" && get("do_pad", false) ? std::optional(mean()) : std::nullopt,
            stretches()};
  }

  ImageProcessor::Normalisation normalisation() {
    const float scale = get("do_rescale", true) ? get("rescale_factor", 1.0F / 255) : 1;
    if (!get("do_normalize", !family_.starts_with("Gemma4"))) return {scale};
    return {scale, mean(), deviation()};
  }

 private:
  Colour colour(const char* key, const Colour& usual) {
    if (!get(key, Json()).is_number()) return get(key, usual);
    const auto value = require<double>(key);
    return {value, value, value};
  }

  std::string family_;
  bool splits_ = false;
};

std::unique_ptr<Tiler> tiler_for(ProcessorSettings& settings, const arch::Vision& vision) {
  const ProcessorTraits traits = settings.traits();
  switch (vision.tiling) {
    case Tiling::kCanvas:
      return canvas_tiles(settings, vision, traits);
    case Tiling::kSplit:
      return split_tiles(settings, vision, traits.filter);
    case Tiling::kArea:
      return within_area(settings, vision, traits.filter);
    case Tiling::kBudget:
      return within_budget(settings, vision, traits.filter);
    default:
      return one_tile(settings, vision, traits);
  }
}

// Only LLaVA's own class pads, so it takes over what the others have as their defaults.
Json with_aspect_ratio(Json settings, const std::string& ratio, const arch::Vision& vision) {
  const bool may_pad = std::ranges::count(vision.processors, "Llava") > 0;
  const std::string only = vision.tiling == Tiling::kCanvas    ? "anyres"
                           : vision.tiling == Tiling::kSquares ? "pad"
                                                               : "";
  if (may_pad ? ratio == "anyres" : ratio != only)
    refuse(
        "image_aspect_ratio: LLaVA-NeXT is always anyres, LLaVA pad or square, and Cambrian pad, "
        "and "
        "other models have their own ways; got {}",
        ratio);
  if (!may_pad || settings.empty()) return settings;
  ProcessorSettings own(settings, vision);
  settings.update({{kTypeKey, "LlavaImageProcessor"},
                   {"do_pad", ratio == "pad"},
                   {"do_center_crop", own.get("do_center_crop", !own.stretches())},
                   {"image_mean", own.mean()},
                   {"image_std", own.deviation()}});
  settings.erase("feature_extractor_type");
  return settings;
}

// Configs spell these two ways, and transformers' versions prefer different ones.
void set_area(Json& settings, const v1::JobSpec& spec) {
  Fields own(settings, "the image processor");
  Fields size(own.get("size", Json::object()), "the image processor: size");
  const std::int64_t most = spec.has_max_pixels()
                                ? spec.max_pixels()
                                : own.get("max_pixels", size.get("longest_edge", 1'003'520L));
  const std::int64_t least =
      spec.has_min_pixels()
          ? spec.min_pixels()
          : std::min(own.get("min_pixels", size.get("shortest_edge", 3136L)), most);
  settings.update({{"min_pixels", least},
                   {"max_pixels", most},
                   {"size", {{"shortest_edge", least}, {"longest_edge", most}}}});
}

}  // namespace

ImageProcessor::ImageProcessor(const Json& settings, const arch::Vision& vision) {
  if (vision.tiling == Tiling::kSquares) {
    tiler_ = padded_squares(vision);
    for (const arch::Vision::Square& square : vision.squares)
      normalisations_.push_back({1.0F / 255, square.mean, square.deviation});
  } else {
    if (settings.empty()) refuse("the model has no {}, so it cannot be given images", kOwnFile);
    ProcessorSettings own(settings, vision);
    tiler_ = tiler_for(own, vision);
    normalisations_ = {own.normalisation()};
  }
  for (auto& [scale, mean, deviation] : normalisations_) {
    if (std::ranges::min(deviation) <= 0) refuse("the image processor's image_std must be above 0");
    for (std::size_t colour = 0; colour < mean.size() && vision.centres_pixels; ++colour) {
      deviation[colour] /= 2;
      mean[colour] += deviation[colour];
    }
  }
}

std::vector<Tiles> ImageProcessor::tiles_of(const Image& image) const {
  const arch::ImageLayout layout = layout_of(image.size);
  std::vector<Tiles> all;
  all.reserve(normalisations_.size());
  for (std::size_t tower = 0; tower < normalisations_.size(); ++tower)
    all.push_back(tiler_->tiles_of(image, layout, tower));
  return all;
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

Json with_image_keys(Json settings, const v1::JobSpec& spec, const arch::Vision& vision) {
  for (const auto& [key, tiling, models] : {std::tuple("min_pixels", Tiling::kArea, "Qwen"),
                                            {"max_pixels", Tiling::kArea, "Qwen"},
                                            {"max_soft_tokens", Tiling::kBudget, "Gemma 4"},
                                            {"image_longest_edge", Tiling::kSplit, "SmolVLM"},
                                            {"do_image_splitting", Tiling::kSplit, "SmolVLM"}}) {
    if (spec::is_set(spec, *spec::find_field(key)) && vision.tiling != tiling)
      refuse("{} is for {}, and this model sizes its images otherwise", key, models);
  }
  if (spec.has_image_aspect_ratio())
    return with_aspect_ratio(settings, spec.image_aspect_ratio(), vision);
  if (settings.empty()) return settings;
  if (spec.has_min_pixels() || spec.has_max_pixels()) set_area(settings, spec);
  if (spec.has_max_soft_tokens()) settings["max_soft_tokens"] = spec.max_soft_tokens();
  if (spec.has_image_longest_edge())
    settings["size"] = {{"longest_edge", spec.image_longest_edge()}};
  if (spec.has_do_image_splitting()) settings["do_image_splitting"] = spec.do_image_splitting();
  return settings;
}

}  // namespace hone::data
