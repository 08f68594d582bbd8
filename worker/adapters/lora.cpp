#include "worker/adapters/lora.h"

#include <map>
#include <set>

#include "arch/plan/kernel_choice.h"
#include "worker/ops/random.h"

namespace hone::adapters {
namespace {

using models::Parameter;

void adapt(models::Linear& linear, models::Parameters& parameters, const LoraConfig& config) {
  const auto declare = [&](std::vector<Parameter::Part> parts, std::int64_t columns) -> Parameter& {
    return parameters.declare({.parts = std::move(parts),
                               .columns = columns,
                               .unit = linear.module->unit,
                               .role = linear.module->role,
                               .trained = true});
  };
  std::vector<ops::LowRank>& terms = linear.projection.low_rank;
  Parameter* down = nullptr;
  std::int64_t column = 0;
  for (const arch::Module::Part& module : linear.module->parts) {
    const std::int64_t first_column = std::exchange(column, column + module.rows);
    if (!config.adapts(*linear.module, module)) continue;
    const arch::LoraTerm term = config.term_for(*linear.module, module);
    // Under dropout each module sees its own input, so their A's cannot be stacked.
    if (!down || config.dropout > 0) {
      down = &declare({}, linear.weight->columns);
      terms.push_back(
          {&down->weight, {}, term.scale, ops::Dropout::at(module.path, config.dropout)});
    }
    down->parts.push_back({term.path + kDownSuffix, term.down_shape[0]});
    const Parameter& up = declare({{term.path + kUpSuffix, term.up_shape[0]}}, term.up_shape[1]);
    terms.back().ups.push_back({&up.weight, first_column});
  }
}

}  // namespace

void attach_lora(models::Model& model, const LoraConfig& config) {
  for (models::Linear& linear : model.linears()) adapt(linear, model.parameters(), config);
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
                       linear.weight->is_block_matrix() && !linear.weight->trained &&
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
