#include "worker/export/merged_weights.h"

#include <absl/strings/str_replace.h>

#include <set>

namespace hone::exports {

using adapters::kDownSuffix;
using adapters::kPeftPrefix;
using adapters::kUpSuffix;
using at::Tensor;

MergedWeights::MergedWeights(const Task& task)
    : model_plan_(task), is_tied_(model_plan_.model->architecture().head.is_tied) {
  const models::Model& model = *model_plan_.model;
  std::set<std::string> trained;
  for (const models::Parameter& parameter : model.parameters().all()) {
    for (std::size_t part = 0; part < parameter.parts.size(); ++part) {
      const std::string& name = parameter.parts[part].name;
      if (parameter.trained || (model_plan_.carries(parameter) && parameter.is_unused()))
        trained.insert(kPeftPrefix + name);
      if (!parameter.is_added())
        entries_.push_back(
            {name, parameter.stored_shape(part), parameter.module, &parameter, part});
    }
  }
  if (!adapter_) return;

  const std::string& head = model.architecture().head.path;
  models::TensorShards expected;
  for (const std::string& name : trained) expected.push_back({name, {}});
  models::load_tensors(*adapter_, expected, model_plan_.extra_in_adapter());
  for (const StoredTensor* tensor : model_plan_.carried_in_adapter()) {
    const std::string path =
        absl::StrReplaceAll(tensor->name, {{kPeftPrefix, ""},
                                           {kDownSuffix, ".weight"},
                                           {kUpSuffix, ".weight"},
                                           {arch::kMagnitudeSuffix, ".weight"}});
    if (!model_plan_.base->stored().carried().contains(path))
      refuse("the adapter has {}, and the model no {} to merge it into", tensor->name, path);
  }
  if (is_tied_ && find_in_adapter(head + kDownSuffix)) {
    entries_.push_back({head + ".weight", model.head().weight->stored_shape(0), model.head().module,
                        model.head().weight, 0});
    is_tied_ = false;
  }
}

const StoredTensor* MergedWeights::find_in_adapter(const std::string& name) const {
  if (!adapter_) return nullptr;
  const auto found = adapter_->tensors().find(kPeftPrefix + name);
  return found == adapter_->tensors().end() ? nullptr : &found->second;
}

Tensor MergedWeights::read(const Entry& entry) const {
  if (adapter_) adapter_->release();
  if (const StoredTensor* saved = find_in_adapter(entry.name))
    return models::weight_of(*saved, entry.shape);
  const models::Parameter& parameter = *entry.parameter;
  const std::string module = entry.name.substr(0, entry.name.rfind('.'));
  const StoredTensor* own = find_in_adapter(module + ".base_layer.weight");
  Tensor base = own ? models::weight_of(*own, entry.shape)
                    : model_plan_.base->read(parameter, entry.part, at::kFloat);
  const arch::Module::Part& part = entry.module->parts[entry.part];
  const auto& lora = model_plan_.lora;
  if (const auto* tokens =
          lora && parameter.columns > 0 ? lora->tokens_of(*entry.module) : nullptr) {
    return base.to(at::kFloat)
        .index_copy(
            0, at::tensor(*tokens).to(at::kLong),
            read_added(module + arch::kTokenRowsSuffix, {std::ssize(*tokens), parameter.columns}));
  }
  if (parameter.columns == 0 || !lora || !lora->adapts(*entry.module, part)) return base;
  const arch::LoraTerm term = lora->term_for(*entry.module, part);
  return parameter.transposed ? merged(base.mT(), term).mT() : merged(base, term);
}

Tensor MergedWeights::read_carried(const std::string& path) const {
  Tensor base = model_plan_.base->read_carried(path);
  if (const StoredTensor* saved = find_in_adapter(path))
    return models::weight_of(*saved, base.sizes()).to(base.scalar_type());
  const std::string module = arch::parent_of(path);
  if (path != module + ".weight" || !find_in_adapter(module + kDownSuffix)) return base;
  if (base.dim() != 2) refuse("the adapter has LoRA for {}, which is no linear layer", module);
  return merged(base, model_plan_.lora->term_for(module, base.size(0), base.size(1)))
      .to(base.scalar_type());
}

Tensor MergedWeights::read_added(const std::string& name,
                                 const std::vector<std::int64_t>& shape) const {
  const StoredTensor* stored = find_in_adapter(name);
  if (!stored) refuse("{} lacks {}{}", adapter_->source(), kPeftPrefix, name);
  return models::weight_of(*stored, shape).to(at::kFloat);
}

Tensor MergedWeights::merged(const Tensor& base, const arch::LoraTerm& term) const {
  const Tensor a = read_added(term.path + kDownSuffix, term.down_shape);
  const Tensor b = read_added(term.path + kUpSuffix, term.up_shape);
  Tensor sum = base.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  if (sum.dim() > 2)
    return sum.baddbmm_(b.unflatten(1, {term.rank, -1}).permute({2, 0, 1}),
                        a.unflatten(0, {-1, term.rank}), 1, term.scale);
  sum.addmm_(b, a, 1, term.scale);
  if (!model_plan_.lora->is_dora) return sum;
  const Tensor norms = at::linalg_vector_norm(sum, 2, 1);
  const Tensor magnitudes = read_added(term.path + arch::kMagnitudeSuffix, {sum.size(0)});
  return sum.mul_((magnitudes / norms.masked_fill(norms.eq(0), 1)).unsqueeze(1));
}

at::ScalarType dtype_named(const std::string& type) {
  return type == "f32" ? at::kFloat : type == "f16" ? at::kHalf : at::kBFloat16;
}

Tensor rounded(const Tensor& values, at::ScalarType dtype, const std::string& name) {
  Tensor result = values.to(dtype).contiguous();
  if (!models::is_finite(result))
    refuse("{} is not finite{}", name, dtype == at::kHalf ? " in f16; export it as bf16" : "");
  return result;
}

}  // namespace hone::exports
