#pragma once

#include <deque>
#include <string>
#include <vector>

#include "worker/model/weights/tensor_shard.h"
#include "worker/model/weights/unit.h"
#include "worker/ops/nf4.h"

namespace hone::models {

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
  // As in arch::Module.
  std::size_t unit = 0;
  arch::Role role = arch::Role::kDecoder;
  // The module that it belongs to. Null for an adapter's, which the base model's files do not have.
  const arch::Module* module = nullptr;
  // As files have it, if that is neither a matrix's nor a vector's.
  std::vector<std::int64_t> shape;
  // Checkpoints have its last two axes swapped, as GPT-2's do.
  bool transposed = false;
  bool trained = false;
  // A factor on its role's learning rate.
  double relative_rate = 1;

  // For a frozen matrix in 4 bits, an entry for each part. It then has no `weight` and no views.
  ops::PackedMatrix packed;
  // As in ops::Weight.
  std::int64_t margin = 0;
  // Set by Parameters::allocate.
  ops::Weight weight;

  bool is_added() const { return module == nullptr; }
  // It is then never on the device.
  bool is_unused() const { return module && module->is_unused; }
  bool is_constant() const { return module && module->is_constant; }
  bool is_embedding() const { return module && module->kind == arch::Module::Kind::kEmbedding; }
  // Whether it is the matrix of a linear layer in a text block.
  bool is_block_matrix() const {
    return module && module->in_text_block() && module->is_text_linear();
  }
  std::int64_t rows() const;
  std::int64_t count() const { return rows() * std::max<std::int64_t>(columns, 1); }
  // Of a part, as checkpoints have it.
  std::vector<std::int64_t> stored_shape(std::size_t part) const;
  // A view of a part's contiguous rows in that shape.
  Tensor as_stored(const Tensor& matrix, std::size_t part) const;
  // By Trainer's rule: all but the model's own vectors, and what has a bias in its name.
  bool decays() const;
};

// Where a tensor of a checkpoint lies in a unit.
struct View {
  std::string name;
  const Parameter* parameter;
  std::size_t part;
  std::int64_t offset;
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
  void allocate(at::Device device, const ops::KernelPlan& plan,
                const ShardConfig& shard_config = {}, const std::vector<Buffer>& frozen = {});
  std::vector<Buffer> frozen_buffers() const;
  const ops::KernelPlan& plan() const { return plan_; }
  const ShardConfig& shard_config() const { return shard_config_; }
  const std::vector<Unit>& units() const { return units_; }
  const std::vector<View>& views() const { return views_; }
  std::vector<View> trained_views() const;
  bool trains(arch::Role role) const;

  // This rank's part of a trained tensor, within any buffer that is laid out as its unit's `own`.
  TensorShard shard_of(const View& view, const Tensor& own) const;
  TensorShard master_of(const View& view) const {
    return shard_of(view, units_[view.parameter->unit].own.master);
  }
  // Sets a tensor to what a file has: its master, or a frozen one within `fill_frozen`.
  void assign(const View& view, const Tensor& stored) const;
  // Gives `fill` a unit's whole frozen buffers to write, and keeps this rank's share of them.
  void fill_frozen(const Unit& unit, const std::function<void()>& fill) const;
  // To be called after writing to masters. It reaches only this rank's shares.
  void refresh_working_copies() const;
  // To be called after the working copies have changed.
  void forget_derived_forms() const;

  std::int64_t count(bool trained) const;

 private:
  // Returns the bytes that they take.
  std::int64_t place_packed(std::size_t unit, at::ScalarType dtype);
  void add_views(Parameter& parameter, std::int64_t offset);
  void describe_units();

  std::deque<Parameter> all_;
  ops::KernelPlan plan_;
  ShardConfig shard_config_;
  std::vector<Unit> units_;
  std::vector<View> views_;
};

}  // namespace hone::models
