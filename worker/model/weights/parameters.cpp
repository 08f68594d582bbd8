#include "worker/model/weights/parameters.h"

#include <fmt/format.h>

#include <map>
#include <ranges>

#include "worker/ops/dispatch.h"

namespace hone::models {
namespace {

std::int64_t row_size(const Parameter& parameter) {
  return std::max<std::int64_t>(parameter.columns, 1) + parameter.margin;
}

Tensor shaped(const Tensor& buffer, const Parameter& parameter, std::int64_t offset,
              std::int64_t rows) {
  const Tensor flat = buffer.narrow(0, offset, rows * row_size(parameter));
  return parameter.columns > 0 ? flat.view({rows, -1}).narrow(1, 0, parameter.columns) : flat;
}

}  // namespace

std::int64_t Parameter::rows() const {
  std::int64_t total = 0;
  for (const Part& part : parts) total += part.rows;
  return total;
}

std::vector<std::int64_t> Parameter::stored_shape(std::size_t part) const {
  if (!shape.empty() || (module && module->kind == arch::Module::Kind::kBareTensor)) return shape;
  std::vector sizes = {parts[part].rows};
  if (columns > 0) sizes.insert(transposed ? sizes.begin() : sizes.end(), columns);
  return sizes;
}

Tensor Parameter::as_stored(const Tensor& matrix, std::size_t part) const {
  return TensorShard{.shape = stored_shape(part), .transposed = transposed}.shaped(matrix);
}

bool Parameter::decays() const {
  return (columns > 0 || is_added()) && parts.front().name.find("bias") == std::string::npos;
}

std::string Parameters::frozen_layout() const {
  std::string layout;
  for (const Parameter& parameter : all_) {
    if (parameter.trained || parameter.is_unused()) continue;
    for (const Parameter::Part& part : parameter.parts)
      layout += fmt::format("{} {} ", part.name, part.rows);
    for (const ops::PackedRows& part : parameter.packed)
      layout += fmt::format("packed {} ", static_cast<int>(part.format));
    layout += fmt::format("{} {}\n", parameter.columns, parameter.margin);
  }
  return layout;
}

void Parameters::allocate(at::Device device, const ops::KernelPlan& plan,
                          const ShardConfig& shard_config, const std::vector<Buffer>& frozen) {
  const at::ScalarType dtype = ops::dtype_of(plan);
  plan_ = plan;
  shard_config_ = shard_config;
  describe_units();
  const auto is_dense = [](const Parameter& parameter) {
    return parameter.packed.empty() && !parameter.is_unused();
  };
  const std::int64_t alignment = shard_config.stage > 0 ? kernels::kCodeGroup : ops::kAlignment;
  std::vector<Unit::Sizes> sizes(units_.size());
  std::map<const Parameter*, std::int64_t> offsets;
  const auto kind_of = [](const Parameter* one) {
    return std::pair(!one->decays(), one->relative_rate);
  };
  std::vector<const Parameter*> order;
  for (const Parameter& parameter : all_) {
    if (is_dense(parameter)) order.push_back(&parameter);
  }
  std::ranges::stable_sort(order, {}, kind_of);
  for (const Parameter* parameter : order) {
    Unit::Sizes& of_unit = sizes[parameter->unit];
    std::int64_t& size = parameter->trained ? of_unit.trained : of_unit.frozen;
    offsets[parameter] = size;
    size += (parameter->rows() + parameter->margin) * row_size(*parameter) + alignment - 1;
    size -= size % alignment;
    if (parameter->trained)
      units_[parameter->unit].add_to_runs({size, parameter->decays(), parameter->relative_rate});
  }
  for (std::size_t i = 0; i < units_.size(); ++i) {
    sizes[i].packed = place_packed(i, dtype);
    if (!frozen.empty())
      std::tie(units_[i].frozen, units_[i].packed) =
          std::tie(frozen.at(2 * i), frozen.at(2 * i + 1));
    units_[i].allocate(sizes[i], at::TensorOptions(device).dtype(dtype), shard_config);
    place_packed(i, dtype);
  }
  for (Parameter& parameter : all_) {
    if (is_dense(parameter)) add_views(parameter, offsets.at(&parameter));
  }
}

void Parameters::describe_units() {
  for (const Parameter& parameter : all_) {
    units_.resize(std::max(units_.size(), parameter.unit + 1));
    if (parameter.unit > 0) units_[parameter.unit].role = parameter.role;
  }
  // The root's embeddings come before every text block, and before nothing else.
  bool follows_trained = false;
  for (Unit& unit : units_ | std::views::drop(1)) {
    follows_trained = follows_trained || trains(unit.role) || arch::is_text(unit.role);
    unit.has_backward = follows_trained;
  }
}

std::int64_t Parameters::place_packed(std::size_t unit, at::ScalarType dtype) {
  std::int64_t size = 0;
  for (Parameter& parameter : all_) {
    if (parameter.unit != unit || parameter.is_unused()) continue;
    for (ops::PackedRows& part : parameter.packed)
      part.place(units_[unit].packed.whole, size, dtype);
  }
  return size;
}

void Parameters::add_views(Parameter& parameter, std::int64_t offset) {
  const Unit& unit = units_[parameter.unit];
  const auto whole = [&](const Buffer& buffer) {
    return shaped(buffer.whole, parameter, offset, parameter.rows());
  };
  parameter.weight = parameter.trained ? ops::Weight{whole(unit.working), whole(unit.gradient)}
                                       : ops::Weight{whole(unit.frozen), {}, parameter.margin};
  if (parameter.margin > 0) {
    // An earlier job's adapter may be in it.
    parameter.weight.with_margin().slice(0, parameter.rows()).zero_();
    parameter.weight.with_margin().slice(1, parameter.columns).zero_();
  }
  for (std::size_t index = 0; const Parameter::Part& part : parameter.parts) {
    views_.push_back({part.name, &parameter, index++, offset});
    offset += part.rows * row_size(parameter);
  }
}

std::vector<Buffer> Parameters::frozen_buffers() const {
  std::vector<Buffer> buffers;
  for (const Unit& unit : units_) buffers.insert(buffers.end(), {unit.frozen, unit.packed});
  return buffers;
}

std::vector<View> Parameters::trained_views() const {
  std::vector<View> trained = views_;
  std::erase_if(trained, [](const View& view) { return !view.parameter->trained; });
  return trained;
}

bool Parameters::trains(arch::Role role) const {
  return std::ranges::any_of(all_,
                             [&](const Parameter& one) { return one.trained && one.role == role; });
}

TensorShard Parameters::shard_of(const View& view, const Tensor& own) const {
  const TensorShard of_unit{.values = own, .begin = units_[view.parameter->unit].first};
  TensorShard shard =
      of_unit.within(view.name, view.parameter->stored_shape(view.part), view.offset);
  shard.transposed = view.parameter->transposed;
  return shard;
}

void Parameters::assign(const View& view, const Tensor& stored) const {
  const Parameter& parameter = *view.parameter;
  if (parameter.trained) return master_of(view).assign(stored);
  const Tensor target = shaped(units_[parameter.unit].frozen.whole, parameter, view.offset,
                               parameter.parts[view.part].rows);
  target.copy_((parameter.transposed ? stored.mT() : stored).reshape(target.sizes()));
}

void Parameters::fill_frozen(const Unit& unit, const std::function<void()>& fill) const {
  if (shard_config_.stage < 3) return fill();
  for (const Buffer& buffer : {unit.frozen, unit.packed}) {
    buffer.take_room();
    buffer.whole.zero_();
  }
  fill();
  for (const Buffer& buffer : {unit.frozen, unit.packed}) {
    buffer.share.copy_(shard_config_.share_of(buffer.whole));
    buffer.let_go();
  }
}

void Parameters::refresh_working_copies() const {
  for (const Unit& unit : units_) unit.working.share.copy_(unit.own.master);
}

void Parameters::forget_derived_forms() const {
  for (const Parameter& parameter : all_) {
    if (!parameter.trained) continue;
    parameter.weight.fp8.reset();
    parameter.weight.row_norms.reset();
  }
}

std::int64_t Parameters::count(bool trained) const {
  std::int64_t total = 0;
  for (const Parameter& parameter : all_) {
    if (parameter.trained == trained && !parameter.is_constant()) total += parameter.count();
  }
  return total;
}

}  // namespace hone::models
