// A launch of one of Hone's kernels on the stand-in device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <typeinfo>

namespace hone::standin {

// Runs the grid, which reaches memory through the two functions below. Afterwards it throws if the
// stream was another card's, if the card has less shared memory, or if an access was illegal or not
// aligned. The type of the kernel's arguments names it.
void launch(const std::type_info& arguments, void* stream, int shared_bytes,
            const std::function<void()>& grid);

void read_bytes(void* value, const void* from, std::size_t size, std::size_t alignment);
void write_bytes(void* to, const void* value, std::size_t size, std::size_t alignment);

}  // namespace hone::standin
