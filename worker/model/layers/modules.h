// A description's modules with their parameters: linear layers, embeddings and norms.
#pragma once

#include <deque>

#include "arch/modules.h"
#include "worker/model/layers/batch.h"
#include "worker/model/layers/token_rows.h"
#include "worker/model/weights/parameters.h"
#include "worker/ops/linear.h"
#include "worker/ops/norm.h"

namespace hone::models {

// One product, or a stack of experts. Adapters plug in here, by adding terms to `projection`.
struct Linear {
  const arch::Module* module;
  Parameter* weight;
  ops::Projection projection;
  // Only for a head.
  std::shared_ptr<const TokenRows> token_rows;
  // For each part of one that is clipped, its arch::kClipBounds.
  std::vector<std::array<const ops::Weight*, 4>> bounds;
  // Whether all parts clip their input alike, as far as that is known yet.
  mutable std::optional<bool> has_one_input;

  bool trains() const {
    return projection.weight->trained() || !projection.low_rank.empty() || token_rows;
  }
  Tensor forward(const Tensor& x, const Batch& batch) const {
    return bounds.empty() ? product(x, batch) : clipped_product(x, batch);
  }
  Tensor product(const Tensor& x, const Batch& batch) const;
  Tensor clipped_product(const Tensor& x, const Batch& batch) const;
};

struct Embedding {
  const ops::Weight* table;
  std::optional<std::int64_t> padding_index;

  std::shared_ptr<const TokenRows> token_rows;

  Tensor forward(const Tensor& ids, const Batch& batch) const;
};

// The residual stream, as two terms whose sum is left to the next norm, which fuses it.
struct Hidden {
  Tensor branch;
  // It may be undefined, as it is before the first block.
  Tensor residual;

  Tensor sum() const { return residual.defined() ? branch + residual : branch; }
};

struct Norm : ops::Norm {
  Tensor forward(const Tensor& x, const Batch& batch) const {
    return forward(Hidden{x, {}}, batch).out;
  }
  ops::Normed forward(const Hidden& hidden, const Batch& batch) const {
    return ops::add_and_norm(batch.plan, hidden.branch, hidden.residual, *this);
  }
};

// Declares a parameter for each weight and bias of a description. The parameters must outlive it.
class Modules {
 public:
  struct Entry {
    Parameter* weight;
    const ops::Weight* bias = nullptr;
    // Set for a product.
    const Linear* linear = nullptr;
  };

  Modules(const arch::Architecture& model, Parameters& parameters);
  Modules(const Modules&) = delete;
  Modules& operator=(const Modules&) = delete;

  // By a module's whole path, or for a fused one that of its first part.
  const Entry& at(const std::string& path) const { return entries_.at(path); }
  // The head is the last.
  std::deque<Linear>& linears() { return linears_; }
  const std::deque<Linear>& linears() const { return linears_; }

 private:
  std::vector<arch::Module> described_;
  std::deque<Linear> linears_;
  std::map<std::string, Entry> entries_;
};

// Finds the modules for the parts of one block or stack. What it returns points into the Modules.
struct Scope {
  const Modules& modules;
  // That the parts' paths are relative to.
  std::string path;
  // The stack's, if it has one.
  ops::RelativeBias relative_bias;

  const Linear& linear(const arch::Linear& linear) const;
  const Linear& linear(const arch::StackedLinear& stack) const;
  Embedding embedding(const arch::Embedding& embedding) const;
  Norm norm(const arch::Norm& norm) const;
  std::optional<Norm> norm(const std::optional<arch::Norm>& norm) const;
  // As one row; null for none.
  const ops::Weight* tensor(const std::optional<arch::BareTensor>& tensor) const;
  ops::Dropout dropout(const arch::Dropout& dropout) const;
};

}  // namespace hone::models
