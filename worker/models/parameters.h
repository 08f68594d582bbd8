#pragma once

#include <deque>
#include <string>
#include <vector>

#include "worker/ops/nf4.h"

namespace hone::models {

using at::Tensor;

// One tensor that an operation uses. A fused projection is one parameter with several named parts.
struct Parameter {
  struct Part {
    // As in a checkpoint of transformers or PEFT.
    std::string name;
    std::int64_t rows;
  };

  std::vector<Part> parts;
  // 0 for a vector.
  std::int64_t columns = 0;
  // 0 for what the blocks share, and 1 + its index for a block.
  std::size_t unit = 0;
  // Checkpoints hold it as [columns, rows], as GPT-2's do.
  bool transposed = false;
  bool trained = false;
  // The base model's files do not have it.
  bool added = false;
  // It is saved with the weights, but never trained, and is zero where a file lacks it.
  bool constant = false;
  bool is_embedding = false;
  // Further names that files may have for it.
  std::vector<std::string> aliases;
  // For a frozen matrix in 4 bits, an entry for each part. It then has no `weight` and no views.
  ops::PackedMatrix packed;
  // As in ops::Weight.
  std::int64_t margin = 0;
  // Set by Parameters::allocate.
  ops::Weight weight;

  std::int64_t rows() const;
  std::int64_t count() const { return rows() * std::max<std::int64_t>(columns, 1); }
  // Of a part, as checkpoints have it.
  std::vector<std::int64_t> stored_shape(std::size_t part) const;
  // By Trainer's rule: all but vectors, and what has a bias in its name.
  bool decays() const;
};

// The flat buffers of one block. The optimizer works on these, never on single parameters.
struct Unit {
  // In the compute dtype.
  Tensor frozen;
  // The bytes of what is in 4 bits.
  Tensor packed;
  // These three hold the trained parameters in one layout. `working` is in the compute dtype, and
  // is `master` itself for fp32.
  Tensor master;
  Tensor gradient;
  Tensor working;
  // The parameters with weight decay come first, and take this many elements.
  std::int64_t decayed = 0;
};

// Where a tensor of a checkpoint lies in a unit.
struct View {
  std::string name;
  const Parameter* parameter;
  std::int64_t offset;
  std::int64_t rows;

  // The tensor, shaped as checkpoints have it, within any buffer that has the parameter's layout.
  Tensor in(const Tensor& buffer) const;
};

// Owns a model's weights. Layers declare parameters, adapters add theirs and choose what is
// trained, and then `allocate` is called once. References to parameters stay valid.
class Parameters {
 public:
  Parameter& declare(Parameter parameter) { return all_.emplace_back(std::move(parameter)); }
  std::deque<Parameter>& all() { return all_; }
  const std::deque<Parameter>& all() const { return all_; }

  // The same for two models only if their frozen parameters lie alike.
  std::string frozen_layout() const;

  // The values start as zeros, unless `frozen` has the `frozen_buffers` of a model with that
  // layout.
  void allocate(at::Device device, at::ScalarType dtype, const ops::Tensors& frozen = {});
  ops::Tensors frozen_buffers() const;
  const std::vector<Unit>& units() const { return units_; }
  const std::vector<View>& views() const { return views_; }
  std::vector<View> trained_views() const;
  // The most exact copy: the master of a trained tensor.
  Tensor values(const View& view) const;
  // To be called after writing to masters.
  void refresh_working_copies() const;

  std::int64_t count(bool trained) const;

 private:
  // Returns the bytes that they take.
  std::int64_t place_packed(std::size_t unit, at::ScalarType dtype);
  void add_views(Parameter& parameter, std::int64_t offset);

  std::deque<Parameter> all_;
  std::vector<Unit> units_;
  std::vector<View> views_;
};

}  // namespace hone::models
