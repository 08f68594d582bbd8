#include "worker/model/weights/base_weights.h"

#include <ATen/Parallel.h>

#include "common/base/hash.h"
#include "common/base/progress.h"
#include "worker/model/weights/stored_nf4.h"
#include "worker/ops/random.h"

namespace hone::models {
namespace {

using Format = ops::PackedRows::Format;

// As torch starts a linear layer, but with a bias of zero.
Tensor drawn(const Parameter& parameter, std::uint64_t seed) {
  Tensor values = at::zeros(parameter.stored_shape(0));
  if (parameter.columns == 0) return values;
  const double bound = 1 / std::sqrt(parameter.columns);
  return values.uniform_(-bound, bound,
                         ops::generator_for(ops::derive(seed, parameter.parts.front().name)));
}

}  // namespace

at::ScalarType BaseWeights::dtype_of(const Parameter& parameter, std::size_t part) const {
  const StoredTensor* stored = stored_.find(parameter.parts[part].name);
  if (!stored || format_of(stored->name) != Format::kDense) return at::kFloat;
  return weight_of({{stored->name, stored->dtype, {0}}}, {0}).scalar_type();
}

at::ScalarType BaseWeights::dtype() const {
  const auto size = [&](const auto& entry) {
    return format_of(entry.first) == Format::kDense ? entry.second.bytes.size() : 0;
  };
  const StoredTensor& largest = std::ranges::max_element(stored_.tensors(), {}, size)->second;
  return weight_of({{largest.name, largest.dtype, {0}}}, {0}).scalar_type();
}

std::string BaseWeights::whole_hash() const {
  constexpr std::size_t kPiece = 32 << 20;
  std::vector<std::string_view> pieces;
  for (const auto& [name, stored] : stored_.own_tensors()) {
    for (std::size_t at = 0; at < stored.bytes.size(); at += kPiece)
      pieces.push_back(stored.bytes.substr(at, kPiece));
  }
  std::vector<std::string> hashes(pieces.size());
  at::parallel_for(0, std::ssize(pieces), 1, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t index = begin; index < end; ++index) {
      hashes[index] = sha256(pieces[index]);
      stored_.release();
      note_progress();
    }
  });
  return sha256(fmt::to_string(fmt::join(hashes, "")));
}

std::string BaseWeights::hash_of_starts() const {
  std::string starts;
  for (const auto& [name, stored] : stored_.own_tensors()) starts += stored.bytes.substr(0, 4096);
  return sha256(starts);
}

Format BaseWeights::format_of(const std::string& weight) const {
  return stored_format(stored_, weight);
}

Tensor BaseWeights::read_dense(const Parameter& parameter, std::size_t part) const {
  stored_.release();
  note_progress();
  const std::vector<std::int64_t> shape = parameter.stored_shape(part);
  const StoredTensor* stored = stored_.find(parameter.parts[part].name);
  if (!stored)
    return stored_.is_new(*parameter.module) ? drawn(parameter, seed_) : at::zeros(shape);
  if (const Format format = format_of(stored->name); format != Format::kDense) {
    ops::PackedRows rows{format, shape.front(), shape.back()};
    rows.place_alone(at::kCPU, at::kFloat);
    load_packed(stored_.tensors(), stored->name, rows);
    return ops::expand(ops::KernelPlan(), {rows}, at::kFloat);
  }
  if (!stored_.has_grown(*stored, *parameter.module)) return weight_of(*stored, shape);
  const Tensor old = weight_of(*stored, {stored->shape[0], shape[1]});
  return at::cat(
      {old,
       old.mean(0, true, at::kFloat).to(old.scalar_type()).expand({shape[0] - old.size(0), -1})});
}

void BaseWeights::fill(const ops::KernelPlan& plan, const ops::PackedRows& rows,
                       const Parameter& parameter, std::size_t part, at::ScalarType dtype) const {
  const std::string& name = parameter.parts[part].name;
  if (format_of(name) != Format::kDense) {
    stored_.release();
    note_progress();
    return load_packed(stored_.tensors(), name, rows);
  }
  const Tensor matrix = read_dense(parameter, part);
  rows.assign(plan, (parameter.transposed ? matrix.t() : matrix).contiguous(), dtype);
}

Tensor BaseWeights::read(const Parameter& parameter, std::size_t part, at::ScalarType dtype) const {
  if (parameter.packed.empty()) return read_dense(parameter, part);
  ops::PackedRows rows = parameter.packed[part];
  rows.place_alone(at::kCPU, dtype);
  const ops::KernelPlan on_host;
  fill(on_host, rows, parameter, part, dtype);
  const Tensor matrix = ops::expand(on_host, {rows}, dtype);
  return parameter.transposed ? matrix.t() : matrix;
}

void BaseWeights::load_into(const Parameters& parameters, at::ScalarType dtype,
                            bool only_trained) const {
  Problems problems;

  for (std::size_t unit = 0; unit < parameters.units().size(); ++unit) {
    const auto is_wanted = [&](const Parameter& parameter) {
      return parameter.unit == unit && !parameter.is_added() && !parameter.is_unused() &&
             (parameter.trained || !only_trained);
    };
    parameters.fill_frozen(parameters.units()[unit], [&] {
      for (const View& view : parameters.views()) {
        if (is_wanted(*view.parameter))
          problems.collect(
              [&] { parameters.assign(view, read_dense(*view.parameter, view.part)); });
      }
      for (const Parameter& parameter : parameters.all()) {
        for (std::size_t part = 0; part < parameter.packed.size() && is_wanted(parameter); ++part)
          problems.collect(
              [&] { fill(parameters.plan(), parameter.packed[part], parameter, part, dtype); });
      }
    });
  }
  stored_.release();
  problems.refuse_if_any();
}

}  // namespace hone::models
