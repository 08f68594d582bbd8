// Walks a description, and lists its weights.
#pragma once

#include "arch/architecture.h"

namespace hone::arch {

// In running order, with the head last. A table that stacks share is listed once.
std::vector<Module> modules_of(const Architecture& model);

// Module::unit for what a stack has before its blocks, in each of them, and after them. The stack
// is one of the model's own.
struct StackUnits {
  std::size_t input = 0;
  std::vector<std::size_t> blocks;
  std::size_t output = 0;
};
StackUnits units_of(const Architecture& model, const Stack& stack);

// As transformers counts them.
std::int64_t parameter_count(const Architecture& model);

}  // namespace hone::arch
