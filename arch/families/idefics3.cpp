// Idefics3 and SmolVLM: a SigLIP tower reads an image's tiles, and one product maps each square of
// its features to a token.
#include "arch/families/config_fields.h"
#include "arch/families/families.h"
#include "arch/families/multimodal.h"
#include "arch/families/towers.h"

namespace hone::arch {

Architecture describe_idefics3(Fields& config) {
  Architecture model =
      describe_text_of(config, {.text_type = "llama",
                                .ties_embeddings = false,
                                .towers = {"model.vision_model", "model.connector"},
                                .text_path = "model.text_model"});
  model.head.is_tied = config.get("tie_word_embeddings", false);
  model.gguf.reset();

  Json sizes = {{"hidden_size", 1152}, {"num_attention_heads", 16}, {"patch_size", 32}};
  nested_config(config, "vision_config");
  sizes.update(config.get("vision_config", Json::object()));
  sizes.update({{"model_type", "siglip_vision_model"}, {"vision_use_head", false}});
  Fields vision_config(sizes, "config.json: vision_config");
  Stack tower = describe_clip_like(vision_config);
  tower.path = "model.vision_model";
  use_final_norm(tower);
  PatchInput& input = tower.patch_input();
  const std::int64_t cell = input.output.cell = read_size(config, "scale_factor", 2, 64);
  const std::int64_t side = input.tile_size / input.patch_size;
  if (side % cell != 0)
    refuse("config.json: scale_factor must divide a tile's {} patches a side", side);

  const std::int64_t tokens = (side / cell) * (side / cell);
  const Linear product{{{"modality_projection.proj", model.decoder().width()}},
                       input.width() * cell * cell};
  const Stack connector{.role = Role::kProjector,
                        .path = "model.connector",
                        .input = FeatureInput{.first = product, .rows_a_tile = tokens}};
  add_optional_tower(model, {tower, connector},
                     {.tiling = Vision::Tiling::kSplit,
                      .processors = {"Idefics3", "SmolVLM"},
                      .tile_size = input.tile_size,
                      .tokens_a_tile = tokens,
                      .image_token = read_image_token(config, "image_token_id", 128257)});
  return model;
}

Architecture describe_smolvlm(Fields& config) { return describe_idefics3(config); }

}  // namespace hone::arch
