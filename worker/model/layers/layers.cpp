#include "worker/model/layers/layers.h"

#include "worker/ops/swiglu.h"

namespace hone::models {

Tensor activate(const Tensor& x, arch::Activation activation) {
  using enum arch::Activation;
  if (activation == kSilu) return at::silu(x);
  if (activation == kRelu) return at::relu(x);
  if (activation == kQuickGelu) return x * (1.702 * x).sigmoid_();
  return at::gelu(x, activation == kGeluTanh ? "tanh" : "none");
}

Tensor Embedding::forward(const Tensor& ids, const Batch& batch) const {
  return ops::embedding(batch.plan, ids, table->weight, padding_index);
}

ops::Normed Norm::forward(const Hidden& hidden, const Batch& batch) const {
  return ops::add_and_norm(batch.plan, hidden.branch, hidden.residual, *this);
}

Tensor Attention::forward(const Tensor& x, const Batch& batch, std::size_t block) const {
  ops::Qkv heads = ops::split_and_rotate(batch.plan, qkv->forward(x, batch), layout, batch.angles);
  if (batch.cache) {
    const Tensor& keys = batch.cache->keys[block].index_copy_(0, batch.cache_rows, heads.k);
    const Tensor& values = batch.cache->values[block].index_copy_(0, batch.cache_rows, heads.v);
    if (!batch.sequences.key_rows.empty()) heads = {heads.q, keys, values};
  }
  return output->forward(
      ops::attention(batch.plan, heads, batch.sequences, options, batch.token_keys), batch);
}

Tensor CrossAttention::forward(const Tensor& x, const Tensor& encoded, const Batch& batch,
                               std::size_t block) const {
  const auto by_head = [&](const Tensor& rows) { return rows.unflatten(1, {-1, head_dim}); };
  ops::Qkv heads{by_head(query->forward(x, batch))};
  if (encoded.defined()) {
    const ops::Tensors halves =
        by_head(key_value->forward(encoded,
                                   {.token_keys = batch.source->token_keys, .plan = batch.plan}))
            .chunk(2, 1);
    heads = {heads.q, halves[0], halves[1]};
  } else {
    heads = {heads.q, batch.cache->source_keys[block], batch.cache->source_values[block]};
  }
  if (batch.cache && encoded.defined()) {
    batch.cache->source_keys.push_back(heads.k.contiguous());
    batch.cache->source_values.push_back(heads.v.contiguous());
  }
  return output->forward(ops::attention(batch.plan, heads, batch.across, options, batch.token_keys),
                         batch);
}

Tensor Mlp::forward(const Tensor& x, const Batch& batch) const {
  Tensor wide = up->forward(x, batch);
  if (!gated) {
    wide = activate(wide, activation);
  } else if (activation == arch::Activation::kSilu) {
    wide = ops::swiglu(batch.plan, wide);
  } else {
    const ops::Tensors halves = wide.chunk(2, 1);
    wide = activate(halves[0], activation) * halves[1];
  }
  return down->forward(ops::dropout(batch.plan, wide, dropout, batch.token_keys), batch);
}

Hidden Block::forward(Hidden hidden, const Tensor& encoded, const Batch& batch) const {
  const auto add = [&](const Norm& norm, const ops::Dropout& dropout, const auto& layer) {
    const ops::Normed input =
        norms_after ? ops::Normed{hidden.branch, hidden.branch} : norm.forward(hidden, batch);
    hidden = {{}, input.sum};
    hidden.branch = ops::dropout(batch.plan, layer(input.out), dropout, batch.token_keys);
    if (norms_after) hidden = {norm.forward(hidden, batch).out, {}};
  };
  add(attention_norm, attention_dropout,
      [&](const Tensor& x) { return attention.forward(x, batch, index); });
  if (crossing) {
    add(crossing->norm, crossing->dropout,
        [&](const Tensor& x) { return crossing->attention.forward(x, encoded, batch, index); });
  }
  add(mlp_norm, mlp_dropout, [&](const Tensor& x) { return mlp.forward(x, batch); });
  return hidden;
}

Scope Scope::operator/(const std::string& name) const {
  Scope inner = *this;
  inner.prefix_ += name + ".";
  return inner;
}

Scope Scope::in_unit(std::size_t unit, arch::Component component) const {
  Scope inner = *this;
  inner.unit_ = unit;
  inner.component_ = component;
  return inner;
}

Scope Scope::idle() const {
  Scope inner = *this;
  inner.idle_ = true;
  return inner;
}

Scope Scope::block(std::size_t index, std::size_t earlier) const {
  Scope inner = *this / std::to_string(index);
  if (!idle_) inner.unit_ = earlier + index + 1;
  return inner;
}

Parameter& Scope::declare(std::vector<Parameter::Part> modules, const std::string& suffix,
                          std::int64_t columns) const {
  for (Parameter::Part& part : modules) part.name = path(part.name) + suffix;
  return parameters_->declare({.parts = std::move(modules),
                               .columns = columns,
                               .unit = unit_,
                               .component = component_,
                               .idle = idle_});
}

Linear* Scope::linear(std::int64_t inputs, std::vector<Parameter::Part> modules, bool bias) const {
  Parameter& weight = declare(modules, ".weight", inputs);
  weight.transposed = transposed_;
  const ops::Projection projection{.weight = &weight.weight,
                                   .bias = bias ? &declare(modules, ".bias", 0).weight : nullptr,
                                   .packed = &weight.packed};
  for (Parameter::Part& module : modules) module.name = path(module.name);
  return &linears_->emplace_back(std::move(modules), &weight, projection);
}

Linear* Scope::tied_linear(const std::string& name, const Embedding& embedding) const {
  Parameter* table = embedding.table;
  return &linears_->emplace_back(
      Linear{{{path(name), table->rows()}}, table, {.weight = &table->weight}});
}

Embedding Scope::embedding(const std::string& name, std::int64_t rows, std::int64_t width,
                           std::optional<std::int64_t> padding_index,
                           const std::vector<std::string>& aliases) const {
  Parameter& table = declare({{name, rows}}, ".weight", width);
  table.is_embedding = true;
  for (const std::string& alias : aliases) table.aliases.push_back(path(alias) + ".weight");
  return {&table, padding_index};
}

Parameter& Scope::tensor(const std::string& name, const std::vector<std::int64_t>& shape) const {
  Parameter& row = declare({{name, 1}}, "", c10::multiply_integers(shape));
  row.shape = shape;
  return row;
}

const ops::Weight* Scope::constant(const std::string& name, std::int64_t width) const {
  Parameter& row = tensor(name, {1, width});
  row.constant = true;
  return &row.weight;
}

Norm Scope::rms_norm(const std::string& name, std::int64_t width, double epsilon) const {
  return {{&declare({{name, width}}, ".weight", 0).weight, nullptr, epsilon}};
}

Norm Scope::layer_norm(const std::string& name, std::int64_t width, double epsilon) const {
  return {{&declare({{name, width}}, ".weight", 0).weight,
           &declare({{name, width}}, ".bias", 0).weight, epsilon}};
}

}  // namespace hone::models
