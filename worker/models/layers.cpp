#include "worker/models/layers.h"

#include "worker/ops/swiglu.h"

namespace hone::models {
namespace {

Tensor activate(const Tensor& x, shapes::Activation activation) {
  using enum shapes::Activation;
  if (activation == kSilu) return at::silu(x);
  if (activation == kRelu) return at::relu(x);
  return at::gelu(x, activation == kGeluTanh ? "tanh" : "none");
}

}  // namespace

Tensor Embedding::forward(const Tensor& ids) const {
  return ops::embedding(ids, table->weight, padding_index);
}

ops::Normed Norm::forward(const Hidden& hidden) const {
  return bias ? ops::add_layer_norm(hidden.branch, hidden.residual, *weight, *bias, epsilon)
              : ops::add_rms_norm(hidden.branch, hidden.residual, *weight, epsilon);
}

Tensor Attention::forward(const Tensor& x, const Batch& batch, std::size_t block) const {
  ops::Qkv heads = ops::split_and_rotate(qkv->forward(x, batch.token_keys), layout, batch.angles);
  if (batch.cache) {
    heads.k = batch.cache->keys[block].index_copy_(0, batch.cache_rows, heads.k);
    heads.v = batch.cache->values[block].index_copy_(0, batch.cache_rows, heads.v);
  }
  return output->forward(ops::attention(heads, batch.sequences, options, batch.token_keys),
                         batch.token_keys);
}

Tensor Mlp::forward(const Tensor& x, const Batch& batch) const {
  Tensor wide = up->forward(x, batch.token_keys);
  if (!gated) {
    wide = activate(wide, activation);
  } else if (activation == shapes::Activation::kSilu) {
    wide = ops::swiglu(wide);
  } else {
    const ops::Tensors halves = wide.chunk(2, 1);
    wide = activate(halves[0], activation) * halves[1];
  }
  return down->forward(wide, batch.token_keys);
}

Hidden Block::forward(const Hidden& hidden, const Batch& batch) const {
  const ops::Normed first = attention_norm.forward(hidden);
  const Tensor attended = attention.forward(first.out, batch, index);
  const ops::Normed second =
      mlp_norm.forward({ops::dropout(attended, attention_dropout, batch.token_keys), first.sum});
  return {ops::dropout(mlp.forward(second.out, batch), mlp_dropout, batch.token_keys), second.sum};
}

Scope Scope::operator/(const std::string& name) const {
  Scope inner = *this;
  inner.prefix_ += name + ".";
  return inner;
}

Scope Scope::block(std::size_t index) const {
  Scope inner = *this / std::to_string(index);
  inner.unit_ = index + 1;
  return inner;
}

Parameter& Scope::declare(std::vector<Parameter::Part> modules, const std::string& suffix,
                          std::int64_t columns) const {
  for (Parameter::Part& part : modules) part.name = path(part.name) + suffix;
  return parameters_->declare({.parts = std::move(modules), .columns = columns, .unit = unit_});
}

const Linear* Scope::linear(std::int64_t inputs, std::vector<Parameter::Part> modules,
                            bool bias) const {
  Parameter& weight = declare(modules, ".weight", inputs);
  weight.transposed = transposed_;
  const ops::Projection projection{.weight = &weight.weight,
                                   .bias = bias ? &declare(modules, ".bias", 0).weight : nullptr};
  for (Parameter::Part& module : modules) module.name = path(module.name);
  return &linears_->emplace_back(std::move(modules), &weight, projection);
}

const Linear* Scope::tied_linear(const std::string& name, const Embedding& embedding) const {
  const Parameter* table = embedding.table;
  return &linears_->emplace_back(
      Linear{{{path(name), table->rows()}}, table, {.weight = &table->weight}});
}

Embedding Scope::embedding(const std::string& name, std::int64_t rows, std::int64_t width,
                           std::optional<std::int64_t> padding_index) const {
  return {&declare({{name, rows}}, ".weight", width), padding_index};
}

Norm Scope::rms_norm(const std::string& name, std::int64_t width, double epsilon) const {
  return {&declare({{name, width}}, ".weight", 0).weight, nullptr, epsilon};
}

Norm Scope::layer_norm(const std::string& name, std::int64_t width, double epsilon) const {
  return {&declare({{name, width}}, ".weight", 0).weight,
          &declare({{name, width}}, ".bias", 0).weight, epsilon};
}

}  // namespace hone::models
