// How an image is cut into tiles, and how its tokens stand in a text.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace hone::arch {

struct ImageSize {
  std::int64_t height = 0;
  std::int64_t width = 0;

  std::int64_t area() const { return height * width; }
  bool operator==(const ImageSize&) const = default;
};

// What becomes of one image. It follows from the image's size and the model's processor.
struct ImageLayout {
  // Among `token_rows`: the embedding that ends a row of an image.
  static constexpr std::int32_t kNewline = -1;

  // In pixels: its own, and that of each tile that the first tower reads.
  ImageSize image;
  ImageSize tile;
  std::int64_t tiles = 1;
  // The rows and columns of those, if there is also an overview.
  ImageSize tiling;
  std::int64_t tokens = 0;
  // They come in so many runs of one length, with text in between.
  std::int64_t runs = 1;
  // At native resolution, their rows and columns. Under kSquares, those of the cells that are kept.
  ImageSize grid;
  // For each token, its row among the features of the tiles. Empty if it is all of them, in order.
  std::vector<std::int32_t> token_rows;
  bool is_native = false;

  // Its pixels, in tiles of Vision::tile_size.
  std::int64_t nominal_tiles() const { return is_native ? tokens : tiles; }
};

using Colour = std::array<double, 3>;
inline constexpr Colour kClipMean = {0.48145466, 0.4578275, 0.40821073};
inline constexpr Colour kClipDeviation = {0.26862954, 0.26130258, 0.27577711};
inline constexpr Colour kHalves = {0.5, 0.5, 0.5};

struct Vision {
  enum class Tiling {
    // Scaled, and perhaps cropped or padded.
    kOneTile,
    // An overview, and then the tiles of the one of `canvases` that suits it best.
    kCanvas,
    // Stretched to whole tiles, and then an overview.
    kSplit,
    // At native resolution: as it is, within a least and a most area.
    kArea,
    // At native resolution: as large as a budget of tokens allows.
    kBudget,
    // Padded to a square, and scaled for each of `squares`. The padding gets no tokens.
    kSquares,
  };
  // What one of several towers reads, as (byte / 255 - mean) / deviation.
  struct Square {
    std::int64_t side;
    Colour padding;
    Colour mean;
    Colour deviation;
  };

  Tiling tiling = Tiling::kOneTile;
  // As an `image_processor_type` begins. The first is for settings that name none.
  std::vector<std::string> processors;
  // In pixels. At native resolution it is the square that one token stands for.
  std::int64_t tile_size = 0;
  std::int64_t tokens_a_tile = 1;
  std::vector<ImageSize> canvases;
  std::vector<Square> squares;
  // In pixels, the most that the tower has positions for.
  std::int64_t longest_side = INT64_MAX;
  // The tower reads 2x - 1 of what the processor gives.
  bool centres_pixels = false;

  // The id that stands for each of an image's tokens. Without one, the texts on either side of an
  // image are tokenised apart.
  std::optional<std::int32_t> image_token;
  std::int32_t start_token = 0;
  std::int32_t end_token = 0;
  // Texts in which `{image}`, `{start}` and `{end}` are those tokens. A chat template writes the
  // mark for an image. The placeholder within that then gives way to the expansion, in which one
  // `{image}` is a whole run.
  std::string mark = "{image}";
  std::string placeholder = "{image}";
  std::string expansion = "{image}";

  bool is_native() const { return tiling == Tiling::kArea || tiling == Tiling::kBudget; }
};

// Of a square grid that lies over an image which was padded to fit it: the rows at its top, and the
// columns at its left, that show only padding. The other two edges have as many.
ImageSize margins_of(ImageSize image, std::int64_t side);
// The whole square root, or nothing if there is none.
std::optional<std::int64_t> side_of(std::int64_t area);

}  // namespace hone::arch
