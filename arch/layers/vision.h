// How an image is cut into tiles, and how many tokens it takes in a sequence.
#pragma once

#include <cstdint>
#include <vector>

namespace hone::arch {

struct ImageSize {
  std::int64_t height;
  std::int64_t width;

  bool operator==(const ImageSize&) const = default;
};

// A vision tower reads square tiles, and gives a token for each patch of a tile.
struct Vision {
  // Among `token_rows`: the embedding that ends a row of an image.
  static constexpr std::int32_t kNewline = -1;

  // In pixels.
  std::int64_t tile_size;
  std::int64_t patch_size;
  // The tower opens each tile with a token of its own.
  bool has_class_token;
  // The first of a tile's tokens is left out of its features.
  bool drops_first_token;
  // The id that stands for each of an image's tokens in the text.
  std::int32_t image_token;
  // If there are any, an image is one tile, and then the tiles of the canvas that suits it best.
  std::vector<ImageSize> canvases;

  std::int64_t patches_a_side() const { return tile_size / patch_size; }
  std::int64_t patch_values() const { return 3 * patch_size * patch_size; }
  std::int64_t tokens_a_tile() const {
    return patches_a_side() * patches_a_side() + (has_class_token ? 1 : 0);
  }
  std::int64_t features_a_tile() const { return tokens_a_tile() - (drops_first_token ? 1 : 0); }

  ImageSize canvas_for(ImageSize image) const;
  std::int64_t tiles_of(ImageSize image) const;
  // For each of an image's tokens, its row among the features of the image's tiles.
  std::vector<std::int32_t> token_rows(ImageSize image) const;
};

}  // namespace hone::arch
