// The layers that model families are assembled from.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "arch/architecture.h"
#include "worker/model/layers/batch.h"
#include "worker/model/weights/parameters.h"
#include "worker/ops/linear.h"
#include "worker/ops/norm.h"

namespace hone::models {

Tensor activate(const Tensor& x, arch::Activation activation);

// The seam where adapters plug in. It may stand for several of transformers' modules, side by side.
struct Linear {
  // Their paths, such as `model.layers.0.self_attn.q_proj`, and their widths.
  std::vector<Parameter::Part> modules;
  Parameter* weight;
  ops::Projection projection;

  Tensor forward(const Tensor& x, const Batch& batch) const {
    return ops::linear(batch.plan, x, projection, batch.token_keys);
  }
};

struct Embedding {
  Parameter* table = nullptr;
  std::optional<std::int64_t> padding_index;

  Tensor forward(const Tensor& ids, const Batch& batch) const;
};

// The residual stream, as two terms whose sum is left to the next norm, which fuses it.
struct Hidden {
  Tensor branch;
  // Undefined before the first block.
  Tensor residual;

  Tensor sum() const { return residual.defined() ? branch + residual : branch; }
};

struct Norm : ops::Norm {
  ops::Normed forward(const Hidden& hidden, const Batch& batch) const;
};

struct Attention {
  const Linear* qkv;
  const Linear* output;
  ops::HeadLayout layout;
  ops::AttentionOptions options;

  Tensor forward(const Tensor& x, const Batch& batch, std::size_t block) const;
};

// From a decoder's tokens to their sources.
struct CrossAttention {
  const Linear* query;
  const Linear* key_value;
  const Linear* output;
  std::int64_t head_dim;
  ops::AttentionOptions options;

  // `encoded` is undefined once the cache has the sources.
  Tensor forward(const Tensor& x, const Tensor& encoded, const Batch& batch,
                 std::size_t block) const;
};

struct Mlp {
  // Twice as wide as `down` takes if it is gated: [gate | up].
  const Linear* up;
  const Linear* down;
  arch::Activation activation;
  bool gated;
  ops::Dropout dropout;

  Tensor forward(const Tensor& x, const Batch& batch) const;
};

struct Block {
  struct Crossing {
    Norm norm;
    CrossAttention attention;
    ops::Dropout dropout;
  };

  // Within its stack.
  std::size_t index;
  Norm attention_norm;
  Attention attention;
  Norm mlp_norm;
  Mlp mlp;
  ops::Dropout attention_dropout;
  ops::Dropout mlp_dropout;
  // Between the other two, in a decoder that has an encoder.
  std::optional<Crossing> crossing;
  // Each norm follows its layer's sum with the residual, and does not precede the layer.
  bool norms_after = false;

  Hidden forward(Hidden hidden, const Tensor& encoded, const Batch& batch) const;
  std::size_t unit() const { return attention.qkv->weight->unit; }
};

// An encoder or a decoder.
struct Stack {
  Embedding tokens;
  std::optional<Embedding> positions;
  // The row of that table for position 0.
  std::int64_t first_position = 0;
  std::optional<Norm> embedding_norm;
  ops::Dropout embedding_dropout;
  std::vector<Block> blocks;
  std::optional<Norm> final_norm;
  ops::Dropout final_dropout;
};

// Declares layers under a path of transformers' module tree, and in one unit.
class Scope {
 public:
  // `transposed` says how the checkpoint holds the weights of linear layers.
  Scope(Parameters& parameters, std::deque<Linear>& linears, bool transposed = false)
      : parameters_(&parameters), linears_(&linears), transposed_(transposed) {}

  Scope operator/(const std::string& name) const;
  Scope in_unit(std::size_t unit, arch::Component component) const;
  // For what files have and nothing runs. Its blocks stay in this scope's unit.
  Scope idle() const;
  // `earlier` counts the units before its stack, without the root.
  Scope block(std::size_t index, std::size_t earlier = 0) const;
  std::string path(const std::string& name) const { return prefix_ + name; }

  Linear* linear(std::int64_t inputs, std::vector<Parameter::Part> modules, bool bias) const;
  // A linear layer whose weight is an embedding's table.
  Linear* tied_linear(const std::string& name, const Embedding& embedding) const;
  Embedding embedding(const std::string& name, std::int64_t rows, std::int64_t width,
                      std::optional<std::int64_t> padding_index = {},
                      const std::vector<std::string>& aliases = {}) const;
  // A bare tensor, which its user sees as one row.
  Parameter& tensor(const std::string& name, const std::vector<std::int64_t>& shape) const;
  // One row, which is never trained.
  const ops::Weight* constant(const std::string& name, std::int64_t width) const;
  Norm rms_norm(const std::string& name, std::int64_t width, double epsilon) const;
  Norm layer_norm(const std::string& name, std::int64_t width, double epsilon) const;

 private:
  Parameter& declare(std::vector<Parameter::Part> modules, const std::string& suffix,
                     std::int64_t columns) const;

  Parameters* parameters_;
  std::deque<Linear>* linears_;
  bool transposed_;
  std::string prefix_;
  std::size_t unit_ = 0;
  arch::Component component_ = arch::Component::kLanguage;
  bool idle_ = false;
};

}  // namespace hone::models
