#include "worker/adapters/lora.h"

#include <map>
#include <set>

#include "arch/plan/kernel_choice.h"
#include "worker/ops/random.h"

namespace hone::adapters {
namespace {

using arch::path_ends_with;
using models::Parameter;

std::string last_part(const std::string& path) { return path.substr(path.rfind('.') + 1); }

std::string module_of(const Parameter::Part& tensor) {
  return tensor.name.substr(0, tensor.name.rfind('.'));
}

void train_saved_modules(models::Parameters& parameters, const LoraConfig& config) {
  for (Parameter& parameter : parameters.all()) {
    std::size_t wanted = 0;
    for (const Parameter::Part& part : parameter.parts) {
      if (!parameter.constant && !parameter.idle && config.saves(module_of(part))) ++wanted;
    }
    parameter.trained = wanted > 0;
    if (parameter.trained && wanted < parameter.parts.size()) {
      refuse("modules_to_save: {} is fused with its neighbours, so name all of them or none",
             module_of(parameter.parts.back()));
    }
  }
}

std::vector<std::string> expand_targets(models::Model& model, const LoraConfig& config) {
  std::vector<std::string> targets = config.targets;
  const bool all_linear = std::erase(targets, "all-linear") > 0;
  for (const models::Linear& linear : model.linears()) {
    if (config.only_in_language_model && linear.weight->component != arch::Component::kLanguage)
      continue;
    for (const Parameter::Part& module : linear.modules) {
      const bool in_block = linear.weight->in_language_block();
      const auto names_it = [&](const std::string& end) {
        return path_ends_with(module.name, end);
      };
      if (all_linear && in_block && std::ranges::none_of(targets, names_it)) {
        targets.push_back(last_part(module.name));
      }
    }
  }

  return targets;
}

void adapt(models::Linear& linear, models::Parameters& parameters, const LoraConfig& config) {
  const auto declare = [&](std::vector<Parameter::Part> parts, std::int64_t columns) -> Parameter& {
    return parameters.declare({.parts = std::move(parts),
                               .columns = columns,
                               .unit = linear.weight->unit,
                               .component = linear.weight->component,
                               .trained = true,
                               .added = true});
  };
  std::vector<ops::LowRank>& terms = linear.projection.low_rank;
  Parameter* down = nullptr;
  std::int64_t column = 0;
  for (const Parameter::Part& module : linear.modules) {
    const std::int64_t first_column = std::exchange(column, column + module.rows);
    if (!config.adapts(module.name, linear.weight->in_language_block())) continue;
    // Under dropout each module sees its own input, so their A's cannot be stacked.
    if (!down || config.dropout > 0) {
      down = &declare({}, linear.weight->columns);
      terms.push_back(
          {&down->weight, {}, config.scale(), ops::Dropout::at(module.name, config.dropout)});
    }
    down->parts.push_back({module.name + kDownSuffix, config.rank});
    const Parameter& up = declare({{module.name + kUpSuffix, module.rows}}, config.rank);
    terms.back().ups.push_back({&up.weight, first_column});
  }
}

}  // namespace

LoraConfig attach_lora(models::Model& model, LoraConfig config) {
  train_saved_modules(model.parameters(), config);
  config.targets = expand_targets(model, config);
  for (models::Linear& linear : model.linears()) adapt(linear, model.parameters(), config);

  return config;
}

std::int64_t widen_for_lora(models::Model& model) {
  constexpr std::int64_t kMultiple = arch::kMarginStep;
  std::map<const ops::Weight*, Parameter*> owners;
  for (Parameter& parameter : model.parameters().all()) owners[&parameter.weight] = &parameter;

  std::vector<Parameter*> widened;
  std::int64_t margin = 0;
  for (const models::Linear& linear : model.linears()) {
    const auto& terms = linear.projection.low_rank;
    const bool suits = terms.size() == 1 && terms.front().dropout.probability == 0 &&
                       linear.weight->in_language_block() && !linear.weight->trained &&
                       linear.weight->packed.empty();
    if (!suits) continue;
    widened.push_back(linear.weight);
    margin = std::max(
        margin, (owners.at(terms.front().down)->rows() + kMultiple - 1) / kMultiple * kMultiple);
  }
  for (Parameter* weight : widened) weight->margin = margin;
  return margin;
}

void initialise_lora(const models::Model& model, std::uint64_t seed) {
  for (const models::View& view : model.parameters().views()) {
    if (!view.name.ends_with(kDownSuffix)) continue;
    const at::Tensor down = at::empty(view.parameter->stored_shape(view.part));
    const double bound = 1 / std::sqrt(down.size(1));
    const at::Generator generator = ops::generator_for(ops::derive(seed, view.name));
    model.parameters().assign(view, down.uniform_(-bound, bound, generator));
  }
}

}  // namespace hone::adapters
