#include "arch/plan/sharing.h"

#include "arch/dropouts.h"
#include "common/spec/methods.h"

namespace hone::arch {

Sharing Sharing::of(const Architecture& model) {
  if (model.seq2seq || !model.is_causal()) return {};
  // Attention gathers only keys and values, for one layer at a time. A delta net runs along the
  // whole of each sequence.
  Sharing sharing{.is_on = true,
                  .cost_of_shared_token = model.count_of<DeltaNet>() > 0 ? 1 : 1.0 / 8};
  for_each_op<Attention>(model.decoder(), [&](const Attention& layer) {
    if (layer.rope && !layer.rope->long_frequencies.empty())
      sharing.longest_short = static_cast<std::int64_t>(layer.rope->original_context);
  });
  return sharing;
}

Sharing Sharing::of_job(const v1::JobSpec& spec, const Architecture& model,
                        const std::optional<LoraConfig>& lora) {
  return spec.share_prefixes() && !obstacle_to_sharing(spec, model, lora) ? of(model) : Sharing();
}

std::optional<std::string> obstacle_to_sharing(const v1::JobSpec& spec, const Architecture& model,
                                               const std::optional<LoraConfig>& lora) {
  if (model.seq2seq || !model.is_causal()) return "an encoder's tokens see what follows them";
  if (!spec::applies_dropout(spec)) return std::nullopt;
  if (lora && lora->dropout > 0)
    return fmt::format("lora_dropout is {}, and each row has its own masks", lora->dropout);
  if (spec.neftune_noise_alpha() > 0) return "neftune_noise_alpha gives each row its own noise";
  if (has_dropout(model)) return "the model has dropout, and each row has its own masks";
  return std::nullopt;
}

}  // namespace hone::arch
