// Matrices that files have in 4 bits. bitsandbytes saves the codes under the weight's name, and the
// rest under that name with endings. A stack of experts in MXFP4 has only two such endings.
#pragma once

#include "arch/stored_weights.h"
#include "worker/model/weights/tensor_io.h"
#include "worker/ops/nf4.h"

namespace hone::models {

// kDense if the weight is stored in the ordinary way.
ops::PackedRows::Format stored_format(const arch::StoredWeights& stored, const std::string& weight);

// Of a weight that bitsandbytes saved.
std::vector<std::int64_t> shape_in_nf4(const StoredTensors& tensors, const std::string& weight);

// `rows` has that format. Refuses other sizes of blocks, and other tables.
void load_packed(const StoredTensors& tensors, const std::string& weight,
                 const ops::PackedRows& rows);

}  // namespace hone::models
