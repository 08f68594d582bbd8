#include "tests/standin/launch.h"

#include "common/base/jobs.h"
#include "tests/standin/machine.h"
#include "tests/standin/memory.h"
#include "worker/kernels/kernels.h"

namespace hone::standin {
namespace {

// The reads or the writes of one block. What is accessed again comes from a cache, so no more has
// moved than they span.
struct Traffic {
  std::uintptr_t lowest = UINTPTR_MAX;
  std::uintptr_t highest = 0;
  std::size_t accessed = 0;

  std::size_t moved() const { return accessed == 0 ? 0 : std::min(accessed, highest - lowest); }
};

struct Touched {
  std::uintptr_t begin;
  std::uintptr_t end;
  char* reachable;
  std::array<Traffic, 2> reads_and_writes;
};

struct Running {
  Ticket work;
  Fault fault;
  std::vector<Touched> blocks;
  // An exception cannot leave a thread's fibre, so the first waits here.
  std::exception_ptr error;
};
Running* running = nullptr;

// Null for an illegal access.
char* access(const void* address, std::size_t size, std::size_t alignment, bool writes) try {
  if (running->error) return nullptr;
  const auto first = reinterpret_cast<std::uintptr_t>(address);
  TORCH_CHECK((first & (alignment - 1)) == 0, "a misaligned address");
  Touched* touched = nullptr;
  for (Touched& one : running->blocks) {
    if (one.begin <= first && first + size <= one.end) touched = &one;
  }
  if (!touched) {
    const Block& block = use_block(address, static_cast<std::int64_t>(size),
                                   current_stream().device_index(), running->work);
    const auto begin = reinterpret_cast<std::uintptr_t>(block.begin);
    touched =
        &running->blocks.emplace_back(Touched{begin, begin + block.size, reachable(block.begin)});
  }
  Traffic& traffic = touched->reads_and_writes[writes ? 1 : 0];
  traffic = {std::min(traffic.lowest, first), std::max(traffic.highest, first + size),
             traffic.accessed + size};
  return touched->reachable + (first - touched->begin);
} catch (const c10::Error&) {
  running->error = std::current_exception();
  return nullptr;
}

}  // namespace

void launch(const std::type_info& arguments, void* stream, int shared_bytes,
            const std::function<void()>& grid) {
  const auto lock = lock_machine();
  const c10::Stream current = current_stream();
  TORCH_CHECK(reinterpret_cast<std::intptr_t>(stream) == key_of(current),
              "a kernel was launched on another stream than its thread's");
  TORCH_CHECK(kCards[current.device_index()].capability >= kTuring,
              "no kernel image is available for execution on the device");
  TORCH_CHECK(shared_bytes <= kernels::most_shared_bytes(kCards[current.device_index()].capability),
              "too many resources requested for launch");
  const std::string name = c10::demangle(arguments.name());
  Running state{enqueue(current), meet_fault(name)};
  running = &state;
  grid();
  running = nullptr;
  if (state.error) std::rethrow_exception(state.error);
  std::size_t bytes = 0;
  for (const Touched& block : state.blocks)
    bytes += block.reads_and_writes[0].moved() + block.reads_and_writes[1].moved();
  charge(name, static_cast<std::int64_t>(bytes), state.fault == Fault::kSlow);
}

void read_bytes(void* value, const void* from, std::size_t size, std::size_t alignment) {
  if (const char* bytes = access(from, size, alignment, /*writes=*/false)) {
    std::memcpy(value, bytes, size);
  } else {
    std::memset(value, 0, size);
  }
}

void write_bytes(void* to, const void* value, std::size_t size, std::size_t alignment) {
  char* bytes = access(to, size, alignment, /*writes=*/true);
  if (!bytes) return;
  std::memcpy(bytes, value, size);
  // The sign of the last value, in any of the types.
  if (running->fault == Fault::kWrong) bytes[size - 1] ^= '\x80';
}

}  // namespace hone::standin
