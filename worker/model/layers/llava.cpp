// LLaVA and LLaVA-NeXT: a tower's features go through a projector, and stand for an image's tokens
// in a language model.
#include "worker/model/layers/tower.h"
#include "worker/model/model.h"
#include "worker/ops/transfer.h"

namespace hone::models {
namespace {

class TowerAndProjector final : public ImageEncoder {
 public:
  TowerAndProjector(const arch::ModelConfig& config, const Scope& root)
      : vision_(*config.vision), tower_(vision_, root / arch::kTowerModule, 1) {
    const std::int64_t width = config.hidden_size;
    const Scope own = root.in_unit(last_unit(), arch::Component::kProjector);
    const Scope layers = own / arch::kProjectorModule;
    projector_ = {
        .up = layers.linear(vision_.feature_width(), {{"linear_1", width}}, vision_.projector_bias),
        .down = layers.linear(width, {{"linear_2", width}}, vision_.projector_bias),
        .activation = vision_.projector_activation,
        .gated = false};
    if (!vision_.canvases.empty()) newline_ = &own.tensor(arch::kNewlineParameter, {width}).weight;
  }

  std::size_t last_unit() const { return vision_.used_blocks() + 2; }

  Tensor embed(const std::vector<ImageInput>& images, bool trains_tower,
               BlockRunner& runner) const override {
    const Tensor features =
        trains_tower ? read_together(images, runner) : read_frozen(images, runner);
    return runner.run(last_unit(), [&] {
      const Tensor projected = projector_.forward(features, {.plan = runner.plan()});
      return newline_ ? arranged(projected, images) : projected;
    });
  }

 private:
  Tensor read_together(const std::vector<ImageInput>& images, BlockRunner& runner) const {
    ops::Tensors tiles;
    for (const ImageInput& image : images) tiles.push_back(image.tiles);
    return tower_.read({at::cat(tiles)}, runner).front();
  }

  // Where a job must be repeatable, an image's features cannot depend on which others the cache
  // has.
  Tensor read_frozen(const std::vector<ImageInput>& images, BlockRunner& runner) const {
    const at::NoGradGuard no_gradients;
    ops::Tensors groups;
    std::vector<std::int64_t> rows;
    for (const ImageInput& image : images) {
      if (image.features.defined()) continue;
      groups.push_back(image.tiles);
      rows.push_back(image.tiles.size(0) * vision_.features_a_tile());
    }
    const bool reads_apart =
        groups.empty() || runner.plan().is_cpu || at::globalContext().deterministicAlgorithms();
    const ops::Tensors made =
        reads_apart ? tower_.read(groups, runner)
                    : tower_.read({at::cat(groups)}, runner).front().split_with_sizes(rows);
    ops::Tensors features;
    for (auto next = made.begin(); const ImageInput& image : images) {
      features.push_back(image.features.defined() ? image.features : *next++);
      if (image.keep) image.keep(features.back());
    }
    return at::cat(features);
  }

  // Without the features of padding, and with the newline after each row.
  Tensor arranged(const Tensor& projected, const std::vector<ImageInput>& images) const {
    std::vector<std::int32_t> rows;
    for (std::int64_t first = 0; const ImageInput& image : images) {
      for (const std::int32_t row : vision_.token_rows(image.size))
        rows.push_back(static_cast<std::int32_t>(row == arch::Vision::kNewline ? projected.size(0)
                                                                               : first + row));
      first += vision_.tiles_of(image.size) * vision_.features_a_tile();
    }
    // The newline's gradient is a sum over many rows, which half precision would not hold.
    return at::cat({projected, ops::tracked(*newline_)})
        .to(at::kFloat)
        .index_select(0, ops::send_together({rows}, projected.device()).front())
        .to(projected.scalar_type());
  }

  arch::Vision vision_;
  Tower tower_;
  Mlp projector_;
  const ops::Weight* newline_ = nullptr;
};

}  // namespace

Layers assemble_llava(const arch::ModelConfig& config, Parameters& parameters,
                      std::deque<Linear>& linears) {
  const Scope root(parameters, linears);
  const auto images = std::make_shared<TowerAndProjector>(config, root);
  return {.decoder = llama_stack(config, root / arch::kLanguageModule, images->last_unit()),
          .images = images};
}

}  // namespace hone::models
