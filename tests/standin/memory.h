// Device memory is one file that is mapped twice. Tensors point into a mapping that cannot be read,
// so a host that does read it gets SIGSEGV; the stand-in's own work goes through the other.
//
// A new block is full of NaN. Everything here needs the machine's lock.
#pragma once

#include <ATen/ATen.h>

#include "tests/standin/streams.h"

namespace hone::standin {

c10::Allocator* device_allocator();

struct Block {
  const char* begin;
  std::int64_t size;
  c10::DeviceIndex card;
  // The stream that it was allocated for, whose later work may get its room once it is freed.
  std::int64_t stream;
  Ticket last_use;
};

// Gives the work the block that holds these bytes. Throws unless they are all within one that is
// allocated, on the work's card, and not in use by a stream that the work's has not waited for.
const Block& use_block(const void* bytes, std::int64_t size, c10::DeviceIndex card, Ticket work);
// Where device memory can be read and written.
char* reachable(const void* bytes);
// The same for a tensor that the work uses: one on the CPU, over the same memory.
at::Tensor reachable(const at::Tensor& tensor, Ticket work);

bool is_pinned(const void* bytes);

}  // namespace hone::standin
