#include "worker/model/layers/modules.h"

#include "worker/ops/dora.h"

namespace hone::models {
namespace {

Parameter bias_parameter(const arch::Module& module) {
  Parameter bias{.unit = module.unit, .role = module.role, .module = &module};
  for (const arch::Module::Part& part : module.parts)
    bias.parts.push_back({part.path + ".bias", part.rows});
  return bias;
}

Parameter weight_parameter(const arch::Module& module) {
  Parameter weight{.unit = module.unit, .role = module.role, .module = &module};
  for (const arch::Module::Part& part : module.parts)
    weight.parts.push_back({module.weight_name(part), part.rows});
  const bool is_bare = module.kind == arch::Module::Kind::kBareTensor;
  weight.columns = is_bare ? std::exchange(weight.parts.front().rows, 1) : module.columns;
  weight.shape = module.shape;
  weight.transposed = module.transposed;
  return weight;
}

std::vector<std::array<const ops::Weight*, 4>> clip_bounds(const arch::Module& module,
                                                           const Modules& modules) {
  std::vector<std::array<const ops::Weight*, 4>> bounds;
  for (const arch::Module::Part& part : module.parts) {
    std::ranges::transform(arch::kClipBounds, bounds.emplace_back().begin(), [&](const char* name) {
      return &modules.at(arch::join_path(arch::parent_of(part.path), name)).weight->weight;
    });
  }
  return bounds;
}

}  // namespace

Tensor Linear::product(const Tensor& x, const Batch& batch) const {
  if (batch.without_adapter) {
    ops::Projection base = projection;
    base.low_rank.clear();
    return ops::linear(batch.plan, x, base, {});
  }
  Tensor y = ops::linear(batch.plan, x, projection, batch.token_keys);
  if (!projection.low_rank.empty() && projection.low_rank.front().ups.front().magnitudes)
    y = ops::with_magnitudes(batch.plan, y, x, projection, batch.token_keys);
  if (token_rows) token_rows->correct_logits_(batch.plan, y, x, projection);
  for (const GuestUse& guest : batch.guests) {
    if (const auto* terms = guest.terms_for(*this))
      ops::add_low_rank_(batch.plan, y, x, *terms, guest.rows);
  }
  return y;
}

// Parts that read one input have as a rule been given the same bounds, and then share one product.
Tensor Linear::clipped_product(const Tensor& x, const Batch& batch) const {
  if (!has_one_input) {
    has_one_input = std::ranges::all_of(bounds | std::views::drop(1), [&](const auto& own) {
      return own[0]->value.equal(bounds[0][0]->value) && own[1]->value.equal(bounds[0][1]->value);
    });
  }
  ops::Tensors parts;
  Tensor whole;
  for (std::int64_t first = 0; const auto& [least_in, most_in, least_out, most_out] : bounds) {
    if (!whole.defined() || !*has_one_input)
      whole = product(x.clamp(least_in->value, most_in->value), batch);
    const std::int64_t outputs = module->parts[parts.size()].rows;
    parts.push_back(whole.narrow(1, first, outputs).clamp(least_out->value, most_out->value));
    first += outputs;
  }
  return parts.size() > 1 ? at::cat(parts, 1) : parts.front();
}

Tensor Embedding::forward(const Tensor& ids, const Batch& batch) const {
  Tensor found = ops::embedding(batch.plan, ids, *table, padding_index);
  if (!token_rows || batch.without_adapter) return found;
  return token_rows->look_up(batch.plan, found, ids, table->value.size(0), padding_index);
}

Modules::Modules(const arch::Architecture& model, Parameters& parameters)
    : described_(arch::modules_of(model)) {
  for (const arch::Module& module : described_) {
    Entry entry{module.is_tied ? at(model.decoder().table_path()).weight
                               : &parameters.declare(weight_parameter(module))};
    if (module.has_bias) entry.bias = &parameters.declare(bias_parameter(module)).weight;
    const bool is_head = module.kind == arch::Module::Kind::kHead;
    if (is_head && model.head.bias) entry.bias = Scope{*this}.tensor(model.head.bias);
    if (module.is_product() || module.kind == arch::Module::Kind::kConvolution ||
        module.kind == arch::Module::Kind::kExperts) {
      entry.linear = &linears_.emplace_back(&module, entry.weight,
                                            ops::Projection{.weight = &entry.weight->weight,
                                                            .bias = entry.bias,
                                                            .packed = &entry.weight->packed,
                                                            .is_head = is_head});
      if (module.is_clipped) linears_.back().bounds = clip_bounds(module, *this);
    }
    entries_.emplace(module.path(), entry);
  }
}

const Linear& Scope::linear(const arch::Linear& linear) const {
  return *modules.at(arch::join_path(path, linear.parts.front().path)).linear;
}

const Linear& Scope::linear(const arch::StackedLinear& stack) const {
  return *modules.at(arch::join_path(path, stack.path)).linear;
}

Embedding Scope::embedding(const arch::Embedding& embedding) const {
  return {&modules.at(arch::join_path(path, embedding.path)).weight->weight,
          embedding.padding_index};
}

Norm Scope::norm(const arch::Norm& norm) const {
  const Modules::Entry& entry = modules.at(arch::join_path(path, norm.path));
  return {{&entry.weight->weight, entry.bias, norm.epsilon, norm.offset, norm.centres}};
}

std::optional<Norm> Scope::norm(const std::optional<arch::Norm>& norm) const {
  return norm ? std::optional(this->norm(*norm)) : std::nullopt;
}

const ops::Weight* Scope::tensor(const std::optional<arch::BareTensor>& tensor) const {
  return tensor ? &modules.at(arch::join_path(path, tensor->path)).weight->weight : nullptr;
}

ops::Dropout Scope::dropout(const arch::Dropout& dropout) const {
  return ops::Dropout::at(arch::join_path(path, dropout.path), dropout.probability);
}

}  // namespace hone::models
