// How the stacks that read images begin and end. worker/model/vision/ runs them.
#pragma once

#include <optional>
#include <vector>

#include "arch/layers/module.h"
#include "arch/layers/vision.h"

namespace hone::arch {

// What a tower gives of a tile. The steps are in their order.
struct TowerOutput {
  // (x - bias) * scale, with constants.
  struct Standardisation {
    BareTensor bias;
    BareTensor scale;
  };

  // It takes the states after so many blocks, side by side. Those after all have the final norm.
  std::vector<std::int64_t> layers;
  bool drops_first_token = false;
  // Unless it is 0, each of those maps is scaled to this side, bilinearly.
  std::int64_t side = 0;
  // The features come cell by cell, and a cell is a square of so many a side.
  std::int64_t cell = 1;
  // A cell gives only its mean.
  bool pools = false;
  double scale = 1;
  std::optional<Standardisation> standardisation;
  // If set, an RMSNorm without weights comes last.
  std::optional<double> norm_epsilon;
};

// How a vision tower begins: norm([class_token, patch_norm(patches(pixel_norm(x)))] + positions).
struct PatchInput {
  // How the table of positions is fitted to a tile's patches.
  enum class Fit {
    // It is a square, which is scaled: bilinearly with aligned corners, or bicubically. The latter
    // leaves a table of the right size as it is.
    kBilinear,
    kBicubic,
    // A patch takes the sum of a row for its column and one for its row. Those are the two halves
    // of
    // the table, or they alternate.
    kHalves,
    kAlternating,
  };

  // A convolution whose stride is its size, or else a product with each patch's pixels in turn.
  Linear patches;
  std::int64_t patch_size = 0;
  // 0 at native resolution.
  std::int64_t tile_size = 0;
  // It was made for video, and takes an image as so many equal frames.
  std::int64_t frames = 1;
  std::optional<Norm> pixel_norm;
  std::optional<Norm> patch_norm;
  std::optional<Embedding> positions;
  Fit fit = Fit::kBicubic;
  std::optional<BareTensor> class_token;
  std::optional<Norm> norm;
  // In patches a side, for the layers that attend in windows.
  std::int64_t window = 0;
  TowerOutput output;

  std::int64_t width() const { return patches.outputs(); }
  std::int64_t tokens_of(ImageSize tile) const {
    return (tile.height / patch_size) * (tile.width / patch_size) + (class_token ? 1 : 0);
  }
};

// All of a projector: after(second(activation(first(before(x))))). As many rows of x as `before` or
// `first` has room for count as one.
struct FeatureInput {
  // The stack whose output is x; and if that is not all of it, x's columns there.
  std::size_t source = 0;
  std::optional<std::pair<std::int64_t, std::int64_t>> columns;
  std::optional<Norm> before;
  Linear first;
  Activation activation = Activation::kGelu;
  std::optional<Linear> second;
  std::optional<Norm> after;
  // Those that it gives for a tile of Vision::tile_size.
  std::int64_t rows_a_tile = 1;
  // The last projector gives an image's tokens. Another's output may be added to those tokens'
  // states after this one of the decoder's blocks.
  std::optional<std::size_t> added_after;
  // It ends each row of an image's tokens. Its path is from the model's root.
  std::optional<BareTensor> newline;
};

// How an aggregator begins: with one learnt query, whose path is from the model's root, in each
// cell of an image.
struct QueryInput {
  BareTensor query;
  // The projectors whose outputs its layers read. The mean of the first is an image's context.
  std::vector<std::size_t> sources;
};

// The further blocks of that aggregator. Each updates the states of the images' cells within the
// decoder, after this one of the decoder's blocks.
struct DecoderInput {
  std::vector<std::size_t> after;
};

}  // namespace hone::arch
