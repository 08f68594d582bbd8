#include "worker/adapters/guest_adapter.h"

#include "arch/stored_weights.h"
#include "common/formats/model_folder.h"
#include "worker/model/weights/tensor_io.h"

namespace hone::adapters {

GuestAdapter::GuestAdapter(const models::Model& model, const fs::path& folder) {
  const LoraConfig config = LoraConfig::of_job({}, model.architecture(), folder).value();
  if (!config.can_share(model.architecture()))
    refuse("only an adapter of plain LoRA in the decoder's blocks can share its base with others");
  arch::check_low_rank_shapes(folder, model.architecture(), config);
  const TensorFiles files(folder, kAdapterStem);
  const auto load = [&](const std::string& path, at::IntArrayRef shape) {
    if (!files.tensors().contains(kPeftPrefix + path)) refuse("{} lacks {}", files.source(), path);
    const at::Tensor stored = models::weight_of(files.tensors().at(kPeftPrefix + path), shape);
    return &weights_.emplace_back(stored.to(model.device(), model.dtype(), false, /*copy=*/true));
  };
  for (const models::Linear& linear : model.linears()) {
    const arch::Module& module = *linear.module;
    for (std::int64_t column = 0; const arch::Module::Part& part : module.parts) {
      const std::int64_t first_column = std::exchange(column, column + part.rows);
      if (!config.adapts(module, part)) continue;
      const arch::LoraTerm term = config.term_for(module, part);
      const ops::LowRank::Up up{load(term.path + kUpSuffix, term.up_shape), first_column};
      terms_[&linear].push_back({load(term.path + kDownSuffix, term.down_shape), {up}, term.scale});
    }
  }
  if (files.tensors().size() > weights_.size())
    refuse("an adapter that holds whole weights cannot share its base with others");
}

}  // namespace hone::adapters
