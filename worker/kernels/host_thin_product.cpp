// A library's product first copies the weight into its own layout, which for a few rows takes
// longer than the product. This one reads the weight once, as it lies and in its own dtype.
#include "worker/kernels/host_generation.h"
#include "worker/kernels/lanes.h"

namespace hone::kernels::host {
namespace {

// With a panel's outputs, their sums fill all but four of the vector registers.
constexpr int kMostRowsAtOnce = 3;

// Asks for the next panel's weights, evenly over the time that this one takes.
struct Prefetcher {
  const char* next;
  Index half_step;

  void advance() {
    __builtin_prefetch(next);
    __builtin_prefetch(next + half_step);
    next += 2 * half_step;
  }
};

template <class T, int kRows>
void multiply_panel(const ThinProduct& args, Index first_row, Index first_output,
                    Prefetcher& kept) {
  const int count = args.outputs - first_output < kPanelOutputs
                        ? static_cast<int>(args.outputs - first_output)
                        : kPanelOutputs;
  const T* weights[kPanelOutputs];
  for (int i = 0; i < kPanelOutputs; ++i)
    weights[i] =
        static_cast<const T*>(args.weight) + (first_output + (i < count ? i : 0)) * args.stride;
  const Index inputs = args.inputs;
  const float* const x = args.x + first_row * inputs;
  Prefetcher prefetcher = kept;
  Lanes sums[2 * kPack] = {};
  for (Index at = 0; at < inputs; at += kPack) {
    prefetcher.advance();
    Lanes factors[kRows];
#pragma GCC unroll 3
    for (int row = 0; row < kRows; ++row) factors[row] = load<float>(x, row * inputs + at);
#pragma GCC unroll 4
    for (int i = 0; i < kPanelOutputs; ++i) {
      const Lanes weight = load<T>(weights[i], at);
#pragma GCC unroll 3
      for (int row = 0; row < kRows; ++row) sums[row * kPanelOutputs + i] += factors[row] * weight;
    }
  }
  kept = prefetcher;

  const Lanes bias = args.bias ? load<T>(args.bias, first_output, count) : Lanes{};
#pragma GCC unroll 3
  for (int row = 0; row < kRows; ++row) {
    const Lanes two = sums_of(sums + row / 2 * kPack);
    const Lanes own =
        row % 2 == 0 ? two : __builtin_shufflevector(two, two, 4, 5, 6, 7, 0, 1, 2, 3);
    const Index place = (first_row + row) * args.outputs + first_output;
    // A count that the compiler knows makes it one instruction.
    count == kPanelOutputs ? store<T>(args.out, place, (own + bias) * args.scale, kPanelOutputs)
                           : store<T>(args.out, place, (own + bias) * args.scale, count);
  }
}

}  // namespace

void run(const ThinProduct& args, Items items) {
  const Index sweeps = (args.rows + kMostRowsAtOnce - 1) / kMostRowsAtOnce;
  for_each_item(args.element, items, [&]<class T>(T, Index panel) {
    const Index first = panel * kPanelOutputs;
    constexpr Index kBytesAStep = sizeof(T) * kPanelOutputs * kPack;
    Prefetcher prefetcher{
        static_cast<const char*>(args.weight) + (first + kPanelOutputs) * args.stride * sizeof(T),
        (kBytesAStep / 2 + sweeps - 1) / sweeps};
    Index row = 0;
    for (; row + kMostRowsAtOnce <= args.rows; row += kMostRowsAtOnce)
      multiply_panel<T, kMostRowsAtOnce>(args, row, first, prefetcher);
    if (args.rows - row == 2) multiply_panel<T, 2>(args, row, first, prefetcher);
    if (args.rows - row == 1) multiply_panel<T, 1>(args, row, first, prefetcher);
  });
}

}  // namespace hone::kernels::host
