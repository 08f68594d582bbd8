// The order of the work. Results exist at once, but only those who have waited for them may see
// them: each stream and the host know how far they have waited for each other stream.
//
// Everything here needs the machine's lock.
#pragma once

#include <c10/core/Stream.h>

#include <functional>

namespace hone::standin {

// One piece of queued work. Their numbers rise over all streams.
struct Ticket {
  std::int64_t stream = 0;
  std::int64_t number = 0;
};

// From the start of the process.
struct Counters {
  std::int64_t launches = 0;
  // Read from and written to device memory. What one launch reads twice counts once.
  std::int64_t bytes = 0;
  // The times that the host has waited for the device.
  std::int64_t waits = 0;
  // Half-precision products whose rows or sizes deny them cuBLAS's fast kernels.
  std::int64_t unaligned_products = 0;
};
Counters& counters();

// This thread's. The streams of a card are numbered from 0, the default one.
c10::Stream current_stream();
std::int64_t key_of(c10::Stream stream);

// Queues a piece of work. `charge` then counts it, and moves the modelled clock that events read.
Ticket enqueue(c10::Stream stream);
void charge(const std::string& name, std::int64_t bytes, bool is_slow = false);
// Whether what the stream does next is sure to follow that work.
bool follows(std::int64_t stream, Ticket work);

// The host waits for all that the stream has. If STANDIN_LOG names a file, each wait adds a line of
// JSON to it, with `cause`, the counters, and the launches since the last wait by name.
void wait_for(c10::Stream stream, const std::string& cause);
// Runs `arrive` when the host has first waited for the work.
void on_arrival(Ticket work, std::function<void()> arrive);

}  // namespace hone::standin
