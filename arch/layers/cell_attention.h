// A layer of the Spatial Vision Aggregator. worker/model/layers/cell_attention.cpp runs it.
#pragma once

#include "arch/layers/mlp.h"

namespace hone::arch {

// Each cell of an image is one query, which sees only that cell of every tower's map. With
// h = input([x | context(the image's context)]), it gives mlp(norm(h + attention(h))).
struct CellAttention {
  struct Projection {
    Norm norm;
    Linear linear;
  };
  struct Map {
    // In a cell.
    std::int64_t features;
    // Added to them, if there are several.
    std::optional<BareTensor> positions;
    Projection key;
    Projection value;
  };

  Linear context;
  Linear input;
  Projection query;
  std::vector<Map> maps;
  Linear output;
  std::int64_t heads = 0;
  Norm norm;
  Mlp mlp;

  std::int64_t keys() const;
};

void list_modules(const CellAttention& layer, const ModuleLister& list);
// Its tokens are cells. It counts the inputs of its linear layers, as those are trained whole.
LayerMemory memory_of(const CellAttention& layer, const StackLoad& load, const TrainingMode& mode);
LayerProducts products_of(const CellAttention& layer, std::int64_t tokens,
                          std::int64_t source_tokens);

}  // namespace hone::arch
