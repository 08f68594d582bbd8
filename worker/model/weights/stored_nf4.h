// A matrix as bitsandbytes saves it in 4 bits: its codes under the weight's name, and the rest
// under that name with endings.
#pragma once

#include "arch/stored_weights.h"
#include "worker/model/weights/tensor_io.h"
#include "worker/ops/nf4.h"

namespace hone::models {

// kDense if the weight is stored in the ordinary way.
ops::PackedRows::Format stored_format(const arch::StoredWeights& stored, const std::string& weight);

// `rows` has that format. Refuses other sizes of blocks, and other tables.
void load_packed(const StoredTensors& tensors, const std::string& weight,
                 const ops::PackedRows& rows);

}  // namespace hone::models
