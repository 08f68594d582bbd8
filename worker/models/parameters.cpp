#include "worker/models/parameters.h"

#include <fmt/format.h>

#include <map>

#include "worker/ops/adamw.h"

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
  std::vector shape = {parts[part].rows};
  if (columns > 0) shape.insert(transposed ? shape.begin() : shape.end(), columns);
  return shape;
}

bool Parameter::decays() const {
  return columns > 0 && parts.front().name.find("bias") == std::string::npos;
}

Tensor View::in(const Tensor& buffer) const {
  const Tensor tensor = shaped(buffer, *parameter, offset, rows);
  return parameter->transposed ? tensor.t() : tensor;
}

std::string Parameters::frozen_layout() const {
  std::string layout;
  for (const Parameter& parameter : all_) {
    if (parameter.trained) continue;
    for (const Parameter::Part& part : parameter.parts)
      layout += fmt::format("{} {} ", part.name, part.rows);
    for (const ops::PackedRows& part : parameter.packed)
      layout += fmt::format("packed {} ", static_cast<int>(part.format));
    layout += fmt::format("{} {}\n", parameter.columns, parameter.margin);
  }
  return layout;
}

void Parameters::allocate(at::Device device, at::ScalarType dtype, const ops::Tensors& frozen) {
  for (const Parameter& parameter : all_)
    units_.resize(std::max(units_.size(), parameter.unit + 1));
  std::vector<std::int64_t> frozen_sizes(units_.size());
  std::vector<std::int64_t> trained_sizes(units_.size());
  std::map<const Parameter*, std::int64_t> offsets;
  for (const bool decaying : {true, false}) {
    for (const Parameter& parameter : all_) {
      if (parameter.decays() != decaying || !parameter.packed.empty()) continue;
      std::int64_t& size = (parameter.trained ? trained_sizes : frozen_sizes)[parameter.unit];
      offsets[&parameter] = size;
      size += (parameter.rows() + parameter.margin) * row_size(parameter) + ops::kAlignment - 1;
      size -= size % ops::kAlignment;
      if (decaying && parameter.trained) units_[parameter.unit].decayed = size;
    }
  }

  const auto zeros = [&](std::int64_t size, at::ScalarType type) {
    return at::zeros({size}, at::TensorOptions(device).dtype(type));
  };
  for (std::size_t i = 0; i < units_.size(); ++i) {
    units_[i].frozen = frozen.empty() ? zeros(frozen_sizes[i], dtype) : frozen.at(2 * i);
    units_[i].packed =
        frozen.empty() ? zeros(place_packed(i, dtype), at::kByte) : frozen.at(2 * i + 1);
    place_packed(i, dtype);
    units_[i].master = zeros(trained_sizes[i], at::kFloat);
    units_[i].gradient = zeros(trained_sizes[i], at::kFloat);
    units_[i].working = units_[i].master.to(dtype);
  }

  for (Parameter& parameter : all_) {
    if (parameter.packed.empty()) add_views(parameter, offsets.at(&parameter));
  }
}

std::int64_t Parameters::place_packed(std::size_t unit, at::ScalarType dtype) {
  std::int64_t size = 0;
  for (Parameter& parameter : all_) {
    if (parameter.unit != unit) continue;
    for (ops::PackedRows& part : parameter.packed) part.place(units_[unit].packed, size, dtype);
  }
  return size;
}

void Parameters::add_views(Parameter& parameter, std::int64_t offset) {
  const Unit& unit = units_[parameter.unit];
  const auto whole = [&](const Tensor& buffer) {
    return shaped(buffer, parameter, offset, parameter.rows());
  };
  parameter.weight = parameter.trained ? ops::Weight{whole(unit.working), whole(unit.gradient)}
                                       : ops::Weight{whole(unit.frozen), {}, parameter.margin};
  if (parameter.margin > 0) {
    // An earlier job's adapter may be in it.
    parameter.weight.with_margin().slice(0, parameter.rows()).zero_();
    parameter.weight.with_margin().slice(1, parameter.columns).zero_();
  }
  for (const Parameter::Part& part : parameter.parts) {
    views_.push_back({part.name, &parameter, offset, part.rows});
    offset += part.rows * row_size(parameter);
  }
}

ops::Tensors Parameters::frozen_buffers() const {
  ops::Tensors buffers;
  for (const Unit& unit : units_) buffers.insert(buffers.end(), {unit.frozen, unit.packed});
  return buffers;
}

std::vector<View> Parameters::trained_views() const {
  std::vector<View> trained = views_;
  std::erase_if(trained, [](const View& view) { return !view.parameter->trained; });
  return trained;
}

Tensor Parameters::values(const View& view) const {
  const Unit& unit = units_[view.parameter->unit];
  return view.in(view.parameter->trained ? unit.master : unit.frozen);
}

void Parameters::refresh_working_copies() const {
  for (const Unit& unit : units_) unit.working.copy_(unit.master);
}

std::int64_t Parameters::count(bool trained) const {
  std::int64_t total = 0;
  for (const Parameter& parameter : all_) {
    if (parameter.trained == trained && !parameter.constant) total += parameter.count();
  }
  return total;
}

}  // namespace hone::models
