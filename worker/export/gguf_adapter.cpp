#include "worker/export/gguf_adapter.h"

#include "worker/export/gguf_model.h"
#include "worker/export/gguf_tensors.h"

namespace hone::exports {
namespace {

[[noreturn]] void refuse_alone(const std::string& what) {
  refuse("llama.cpp takes no adapter {}; --format gguf merges it into its base", what);
}

void check_is_plain(const MergedWeights& weights) {
  const std::optional<arch::LoraConfig>& lora = weights.model_plan().lora;
  if (!lora) refuse("gguf_adapter needs an adapter, and this is a whole model; use --format gguf");
  if (lora->is_dora) refuse_alone("with DoRA");
  if (!lora->trainable_tokens.empty()) refuse_alone("that has trained the rows of tokens");
  if (!lora->modules_to_save.empty() || !weights.model_plan().base->stored().replaced().empty())
    refuse_alone("that holds whole modules");
  if (!lora->target_parameters.empty()) refuse_alone("of experts or routers");
  if (weights.is_tied() != weights.model_plan().model->architecture().head.is_tied)
    refuse_alone("of a tied head");
}

// A layout only picks and reorders a matrix's rows and columns. Returns which, along one axis.
at::Tensor order_along(int axis, const GgufTensor& tensor) {
  const std::vector<std::int64_t>& shape = tensor.entry->shape;
  const at::Tensor numbers = at::arange(shape[axis], at::kInt).unsqueeze(1 - axis).expand(shape);
  return tensor.layout(numbers).select(1 - axis, 0).to(at::kLong);
}

}  // namespace

void write_gguf_adapter(const MergedWeights& weights, const std::string& type,
                        const fs::path& path) {
  GgufFile file = begin_gguf(weights.model_plan().model->architecture(), type);
  check_is_plain(weights);
  file.set_text("general.type", "adapter");
  file.set_text("adapter.type", "lora");
  // With 0, llama.cpp takes the terms as they are. Each has its own scale in B.
  file.set_number("adapter.lora.alpha", 0);
  const arch::LoraConfig& lora = *weights.model_plan().lora;
  for (const GgufTensor& tensor : list_tensors(weights)) {
    const MergedWeights::Entry& entry = *tensor.entry;
    if (entry.parameter->columns == 0 ||
        !lora.adapts(*entry.module, entry.module->parts[entry.part]))
      continue;
    const arch::LoraTerm term = lora.term_for(*entry.module, entry.module->parts[entry.part]);
    if (tensor.shape.size() != 2) refuse_alone("of " + term.path);
    file.add_tensor(tensor.name + ".lora_a", {term.rank, tensor.shape[1]}, gguf_type_named(type),
                    [=, &weights] {
                      return weights.read_added(term.path + arch::kDownSuffix, term.down_shape)
                          .index_select(1, order_along(1, tensor));
                    });
    file.add_tensor(tensor.name + ".lora_b", {tensor.shape[0], term.rank}, gguf_type_named(type),
                    [=, &weights] {
                      return weights.read_added(term.path + arch::kUpSuffix, term.up_shape)
                                 .index_select(0, order_along(0, tensor)) *
                             term.scale;
                    });
  }
  file.write(path);
}

}  // namespace hone::exports
