#include "tests/unit/emulation.h"

#include <ucontext.h>

#include <array>
#include <deque>
#include <stdexcept>
#include <vector>

#include "worker/kernels/kernels.h"

namespace hone::kernels {
namespace {

constexpr unsigned kMostThreads = 1024;

struct Fibre {
  ucontext_t context;
  std::array<char, 32 << 10> stack;
  double offered;
};

struct Block {
  const std::function<void()>* kernel;
  ucontext_t scheduler;
  std::array<Fibre, kMostThreads> fibres;
  std::deque<unsigned> ready;
  // The threads that wait at each warp's barrier, and at the block's.
  std::array<std::vector<unsigned>, kMostThreads / kWarp> at_warp;
  std::vector<unsigned> at_block;
  unsigned finished;
};
Block block;

// Threads that are let go run before all others, so that a warp gets as far ahead as it can.
void wait_at(std::vector<unsigned>& barrier, unsigned members) {
  barrier.push_back(threadIdx.x);
  if (barrier.size() == members) {
    block.ready.insert(block.ready.begin(), barrier.begin(), barrier.end());
    barrier.clear();
  }
  swapcontext(&block.fibres[threadIdx.x].context, &block.scheduler);
}

void run_thread() {
  (*block.kernel)();
  ++block.finished;
}

void start_fibre(unsigned thread) {
  Fibre& fibre = block.fibres[thread];
  getcontext(&fibre.context);
  fibre.context.uc_stack = {fibre.stack.data(), 0, fibre.stack.size()};
  fibre.context.uc_link = &block.scheduler;
  makecontext(&fibre.context, run_thread, 0);
  block.ready.push_back(thread);
}

void run_block() {
  block.finished = 0;
  for (unsigned thread = 0; thread < blockDim.x; ++thread) start_fibre(thread);
  while (!block.ready.empty()) {
    threadIdx.x = block.ready.front();
    block.ready.pop_front();
    swapcontext(&block.scheduler, &block.fibres[threadIdx.x].context);
  }
  if (block.finished != blockDim.x) throw std::logic_error("not every thread reached a barrier");
}

}  // namespace

void run_grid(std::int64_t blocks, int threads, const std::function<void()>& kernel) {
  if (blocks < 1 || threads > static_cast<int>(kMostThreads))
    throw std::logic_error("a bad launch");
  block.kernel = &kernel;
  gridDim.x = blocks;
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) run_block();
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

std::optional<Card> find_card(int /*index*/) { return std::nullopt; }
bool run_on_host() { return true; }

}  // namespace hone::kernels
