#include "worker/export/merged_weights.h"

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
  if (!model_plan_.adapter_folder) return;

  adapter_.emplace(*model_plan_.adapter_folder, "adapter_model");
  const std::string& head = model.architecture().head.path;
  models::TensorShards expected;
  for (const std::string& name : trained) expected.push_back({name, {}});
  models::load_tensors(*adapter_, expected, model_plan_.extra_in_adapter());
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
  const StoredTensor* down = find_in_adapter(module + kDownSuffix);
  if (!down || parameter.columns == 0) return base;

  const std::int64_t rank = model_plan_.lora->rank;
  const Tensor a = models::weight_of(*down, {rank, parameter.columns}).to(at::kFloat);
  const Tensor b = models::weight_of(*find_in_adapter(module + kUpSuffix),
                                     {parameter.parts[entry.part].rows, rank})
                       .to(at::kFloat);
  Tensor sum = base.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  (parameter.transposed ? sum.t() : sum).addmm_(b, a, 1, model_plan_.lora->scale());
  return sum;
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
