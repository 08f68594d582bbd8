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
    if (!down || config.dropout > 0 || term.scale != terms.back().scale ||
        term.down_shape[0] != down->parts.back().rows) {
      down = &declare({}, linear.weight->columns);
      terms.push_back(
          {&down->weight, {}, term.scale, ops::Dropout::at(module.path, config.dropout)});
    }
    down->parts.push_back({term.path + kDownSuffix, term.down_shape[0]});
    const Parameter& up = declare({{term.path + kUpSuffix, term.up_shape[0]}}, term.up_shape[1]);
    terms.back().ups.push_back(
        {&up.weight, first_column,
         config.is_dora ? &declare({{term.path + arch::kMagnitudeSuffix, module.rows}}, 0).weight
                        : nullptr});
  }
}

// Null if the adapter has none for that module.
std::shared_ptr<const models::TokenRows> declare_rows(const arch::Module& module,
                                                      models::Parameters& parameters,
                                                      const LoraConfig& config) {
  const std::vector<std::int32_t>* tokens = config.tokens_of(module);
  if (!tokens) return nullptr;
  const Parameter& rows =
      parameters.declare({.parts = {{module.path() + arch::kTokenRowsSuffix, std::ssize(*tokens)}},
                          .columns = module.columns,
                          .trained = true});
  return std::make_shared<models::TokenRows>(rows.weight, *tokens);
}

}  // namespace

void attach_lora(models::Model& model, const LoraConfig& config) {
  for (models::Linear& linear : model.linears()) adapt(linear, model.parameters(), config);
  models::Linear& head = model.linears().back();
  model.embeddings().token_rows = declare_rows(*model.table().module, model.parameters(), config);
  head.token_rows = head.module->is_tied ? model.embeddings().token_rows
                                         : declare_rows(*head.module, model.parameters(), config);
}

void hasten_ups(models::Model& model, double ratio) {
  for (Parameter& parameter : model.parameters().all()) {
    if (parameter.trained &&
        (parameter.columns == 0 || parameter.parts.front().name.ends_with(kUpSuffix)))
      parameter.relative_rate = ratio;
  }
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

void initialise_lora(const models::Model& model, const LoraConfig& config,
                     const models::BaseWeights& base, std::uint64_t seed) {
  const models::Parameters& parameters = model.parameters();
  std::map<std::string, const models::View*> added;
  for (const models::View& view : parameters.views()) {
    if (view.parameter->is_added()) added[view.name] = &view;
    if (!view.name.ends_with(kDownSuffix)) continue;
    const at::Tensor down = at::empty(view.parameter->stored_shape(view.part));
    const double bound = 1 / std::sqrt(down.size(1));
    const at::Generator generator = ops::generator_for(ops::derive(seed, view.name));
    parameters.assign(view, down.uniform_(-bound, bound, generator));
  }
  for (const Parameter& own : parameters.all()) {
    for (std::size_t part = 0; part < own.parts.size() && !own.is_added() && own.columns > 0;
         ++part) {
      const std::string& path = own.module->parts[part].path;
      const auto read = [&] { return base.read(own, part, model.dtype()); };
      if (const auto rows = added.find(path + arch::kTokenRowsSuffix); rows != added.end())
        parameters.assign(*rows->second,
                          read().index_select(0, at::tensor(*config.tokens_of(*own.module))));
      if (const auto lengths = added.find(path + arch::kMagnitudeSuffix); lengths != added.end())
        parameters.assign(*lengths->second,
                          at::linalg_vector_norm(read().to(model.dtype()), 2,
                                                 own.transposed ? 0 : 1, false, at::kFloat));
    }
  }
}

}  // namespace hone::adapters
