#include "worker/model/weights/base_weights.h"

#include <ATen/Parallel.h>

#include "common/base/hash.h"
#include "common/base/progress.h"
#include "worker/model/weights/stored_4bit.h"
#include "worker/ops/random.h"

namespace hone::models {
namespace {

using Format = ops::PackedRows::Format;

// A head of scores starts as in transformers. A projector starts as torch's linear layers do, but
// with a bias of zero.
Tensor drawn(const arch::Architecture& model, const Parameter& parameter, std::uint64_t seed) {
  const std::string& name = parameter.parts.front().name;
  Tensor values = at::zeros(parameter.stored_shape(0));
  if (parameter.columns == 0) return values.fill_(name.ends_with(".bias") ? 0 : 1);
  const at::Generator generator = ops::generator_for(ops::derive(seed, name));
  if (parameter.module->deviation > 0)
    return values.normal_(0, parameter.module->deviation, generator);
  if (parameter.module->in_score_head)
    return values.normal_(0, model.score_head->deviation, generator);
  const double bound = 1 / std::sqrt(parameter.columns);
  return values.uniform_(-bound, bound, generator);
}

// A table may have spare rows, of which new tokens take the first.
Tensor with_fresh_rows(const Tensor& table, std::int64_t rows, const arch::NewTokens& added) {
  const bool has_any = added.end_of_fresh > added.first_fresh;
  const std::int64_t first = has_any ? std::min(added.first_fresh, table.size(0)) : table.size(0);
  const std::int64_t end = table.size(0) < rows ? rows : added.end_of_fresh;
  if (first >= end) return table;
  const Tensor old = table.slice(0, 0, first);
  return at::cat({old,
                  old.mean(0, true, at::kFloat).to(old.scalar_type()).expand({end - first, -1}),
                  table.slice(0, end)});
}

}  // namespace

at::ScalarType BaseWeights::dtype_of(const Parameter& parameter, std::size_t part) const {
  const std::vector<TensorHeader> pieces = stored_.pieces_of(*parameter.module);
  const StoredTensor* stored =
      stored_.find(pieces.empty() ? parameter.parts[part].name : pieces.front().name);
  return stored && format_of(stored->name) == Format::kDense ? stored_type(stored->dtype)
                                                             : at::kFloat;
}

at::ScalarType BaseWeights::dtype() const {
  const auto size = [&](const auto& entry) {
    const bool is_dense = format_of(entry.first) == Format::kDense && entry.second.dtype != "U8";
    return is_dense ? entry.second.bytes.size() : 0;
  };
  return stored_type(std::ranges::max_element(stored_.tensors(), {}, size)->second.dtype);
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

Tensor BaseWeights::expanded(const std::string& name, std::int64_t rows,
                             std::int64_t columns) const {
  ops::PackedRows packed{format_of(name), rows, columns};
  packed.place_alone(at::kCPU, at::kFloat);
  load_packed(stored_.tensors(), name, packed);
  return ops::expand(ops::KernelPlan(), {packed}, at::kFloat);
}

Tensor BaseWeights::read_stored(const StoredTensor& stored,
                                const std::vector<std::int64_t>& shape) const {
  return format_of(stored.name) == Format::kDense
             ? weight_of(stored, shape)
             : expanded(stored.name, shape.front(), shape.back());
}

TensorHeader BaseWeights::header_of_carried(const std::string& path) const {
  const std::string& name = stored_.carried().at(path);
  if (format_of(path) != Format::kDense)
    return {name, stored_name(dtype()), shape_in_nf4(stored_.tensors(), path)};
  return {name, stored_.tensors().at(path).dtype, stored_.tensors().at(path).shape};
}

Tensor BaseWeights::read_carried(const std::string& path) const {
  stored_.release();
  note_progress();
  const TensorHeader header = header_of_carried(path);
  return read_stored(stored_.tensors().at(path), header.shape).to(stored_type(header.dtype));
}

Tensor BaseWeights::read_dense(const Parameter& parameter, std::size_t part) const {
  stored_.release();
  note_progress();
  const auto& [name, rows] = parameter.parts[part];
  const std::vector<std::int64_t> shape = parameter.stored_shape(part);
  if (format_of(name) == Format::kMxfp4)
    return parameter.as_stored(expanded(name, rows, parameter.columns), part);
  ops::Tensors pieces;
  for (const TensorHeader& piece : stored_.pieces_of(*parameter.module))
    pieces.push_back(read_stored(*stored_.find(piece.name), piece.shape));
  if (!pieces.empty()) return at::cat(pieces).view(shape);

  const StoredTensor* stored = stored_.find(name);
  if (!stored)
    return stored_.is_new(*parameter.module) ? drawn(stored_.model(), parameter, seed_)
                                             : at::zeros(shape);
  const bool has_grown = stored_.has_grown(*stored, *parameter.module);
  if (has_grown && parameter.is_constant())
    return at::constant_pad_nd(weight_of(*stored, stored->shape), {0, shape[1] - stored->shape[1]});
  if (!stored_.model().is_vocabulary(*parameter.module)) return read_stored(*stored, shape);
  const bool is_short = has_grown && format_of(stored->name) == Format::kDense;
  return with_fresh_rows(read_stored(*stored, {is_short ? stored->shape[0] : rows, shape[1]}), rows,
                         stored_.model().new_tokens);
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
  rows.assign(plan, (parameter.transposed ? matrix.mT() : matrix).contiguous().flatten(0, -2),
              dtype);
}

Tensor BaseWeights::read(const Parameter& parameter, std::size_t part, at::ScalarType dtype) const {
  if (parameter.packed.empty()) return read_dense(parameter, part);
  ops::PackedRows rows = parameter.packed[part];
  rows.place_alone(at::kCPU, dtype);
  const ops::KernelPlan on_host;
  fill(on_host, rows, parameter, part, dtype);
  return parameter.as_stored(ops::expand(on_host, {rows}, dtype), part);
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
