// The shape of what lets a language model see, and how many tokens an image takes of it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "arch/layers/activation.h"

namespace hone::arch {

// Each is frozen or trained, and has its rate, apart from the others.
enum class Component { kLanguage, kTower, kProjector };

// transformers' paths.
inline constexpr const char* kLanguageModule = "model.language_model";
inline constexpr const char* kTowerModule = "model.vision_tower";
inline constexpr const char* kProjectorModule = "model.multi_modal_projector";
inline constexpr const char* kNewlineParameter = "model.image_newline";

struct ImageSize {
  std::int64_t height;
  std::int64_t width;

  bool operator==(const ImageSize&) const = default;
};

// CLIP's or SigLIP's. It reads square tiles.
struct Tower {
  // CLIP's opens a tile with a token of its own, and norms its embeddings.
  bool is_clip;
  std::int64_t hidden_size;
  std::int64_t intermediate_size;
  std::int64_t heads;
  std::int64_t blocks;
  std::int64_t tile_size;
  std::int64_t patch_size;
  Activation activation;
  double norm_epsilon;
  // SigLIP's, which LLaVA stores and does not use.
  bool has_pooling_head;

  std::int64_t patches_a_side() const { return tile_size / patch_size; }
  std::int64_t tokens() const { return patches_a_side() * patches_a_side() + (is_clip ? 1 : 0); }
  std::int64_t patch_values() const { return 3 * patch_size * patch_size; }
};

struct Vision {
  // Among `token_rows`: the embedding that ends a row of an image.
  static constexpr std::int32_t kNewline = -1;

  Tower tower;
  // A feature is the states after this many blocks, side by side.
  std::vector<std::int64_t> feature_layers;
  bool drops_first_token;
  Activation projector_activation;
  bool projector_bias;
  std::int32_t image_token;
  // LLaVA-NeXT's. An image is one tile, and then the tiles of the canvas that suits it best.
  std::vector<ImageSize> canvases;

  std::int64_t used_blocks() const { return std::ranges::max(feature_layers); }
  std::int64_t feature_width() const { return std::ssize(feature_layers) * tower.hidden_size; }
  std::int64_t features_a_tile() const { return tower.tokens() - (drops_first_token ? 1 : 0); }

  ImageSize canvas_for(ImageSize image) const;
  std::int64_t tiles_of(ImageSize image) const;
  // For each of an image's tokens, its row among the features of the image's tiles.
  std::vector<std::int32_t> token_rows(ImageSize image) const;
};

}  // namespace hone::arch
