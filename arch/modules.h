// Walks a description, and lists its weights.
#pragma once

#include "arch/architecture.h"

namespace hone::arch {

// In running order, with the head last. A table that stacks share is listed once.
std::vector<Module> modules_of(const Architecture& model);

// Module::unit for what a stack has outside its blocks, and for its first block. The stack is one
// of the model's own.
struct StackUnits {
  std::size_t input;
  std::size_t first_block;
};
StackUnits units_of(const Architecture& model, const Stack& stack);

// As transformers counts them.
std::int64_t parameter_count(const Architecture& model);

}  // namespace hone::arch
