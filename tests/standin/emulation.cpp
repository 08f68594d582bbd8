#include "tests/standin/emulation.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <deque>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "worker/kernels/kernels.h"

namespace hone::kernels {
namespace {

constexpr unsigned kMostThreads = 1024;
constexpr int kGuardBytes = 1024;

// A fibre is made once with ucontext, and then switched with _longjmp, which needs no system call.
struct Fibre {
  bool made;
  std::jmp_buf place;
  std::array<char, 64 << 10> stack;
  double offered;
};

struct Block {
  const std::function<void()>* kernel;
  std::jmp_buf scheduler;
  std::array<Fibre, kMostThreads> fibres;
  std::deque<unsigned> ready;
  // The threads that wait at each warp's barrier, and at the block's.
  std::array<std::vector<unsigned>, kMostThreads / kWarp> at_warp;
  std::vector<unsigned> at_block;
  unsigned finished;
  alignas(128) std::array<unsigned char, 256 << 10> shared;
};
Block block;  // NOLINT(bugprone-throwing-static-initialization)

void yield() {
  if (_setjmp(block.fibres[threadIdx.x].place) == 0) _longjmp(block.scheduler, 1);
}

// Threads that are let go run before all others, so that a warp gets as far ahead as it can.
void wait_at(std::vector<unsigned>& barrier, unsigned members) {
  barrier.push_back(threadIdx.x);
  if (barrier.size() == members) {
    block.ready.insert(block.ready.begin(), barrier.begin(), barrier.end());
    barrier.clear();
  }
  yield();
}

void run_threads() {
  for (;; yield()) {
    (*block.kernel)();
    ++block.finished;
  }
}

void resume(Fibre& fibre) {
  if (_setjmp(block.scheduler) != 0) return;
  if (std::exchange(fibre.made, true)) _longjmp(fibre.place, 1);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fibre.stack.data(), 0, fibre.stack.size()};
  makecontext(&context, run_threads, 0);
  setcontext(&context);
}

void run_block() {
  block.finished = 0;
  for (unsigned thread = 0; thread < blockDim.x; ++thread) block.ready.push_back(thread);
  while (!block.ready.empty()) {
    threadIdx.x = block.ready.front();
    block.ready.pop_front();
    resume(block.fibres[threadIdx.x]);
  }
  if (block.finished != blockDim.x) throw std::logic_error("not every thread reached a barrier");
}

}  // namespace

void* shared_memory() { return block.shared.data(); }

void run_grid(std::int64_t blocks, int threads, int shared_bytes,
              const std::function<void()>& kernel) {
  if (blocks < 1 || threads > static_cast<int>(kMostThreads))
    throw std::logic_error("a bad launch");
  block.kernel = &kernel;
  gridDim.x = blocks;
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    // All ones are NaN in every type, so a read before the first write shows.
    const std::span reachable = std::span(block.shared).first(shared_bytes + kGuardBytes);
    std::ranges::fill(reachable, 0xff);
    run_block();
    if (std::ranges::count(reachable.last(kGuardBytes), 0xff) != kGuardBytes)
      throw std::logic_error("a write past the end of shared memory");
  }
}

void __syncthreads() { wait_at(block.at_block, blockDim.x); }

double exchange_in_warp(double value, int lane_mask) {
  std::vector<unsigned>& barrier = block.at_warp[threadIdx.x / kWarp];
  block.fibres[threadIdx.x].offered = value;
  wait_at(barrier, kWarp);
  const double received = block.fibres[threadIdx.x ^ lane_mask].offered;
  wait_at(barrier, kWarp);
  return received;
}

}  // namespace hone::kernels
