// A delta net's convolution, its SiLU, and the lengths of queries and keys in one kernel. A thread
// walks a run of tokens with a pack of channels, and holds the inputs that the taps still need.
#include "worker/kernels/delta_net.cuh"

namespace hone::kernels {
namespace {

constexpr int kReach = kDeltaTaps - 1;

// A thread has many registers, so a multiprocessor is filled better with small blocks.
constexpr int kConvolverThreads = 128;

Index convolver_blocks(const DeltaLayer& layer, int run_count) {
  return blocks_for(run_count * blocks_for(layer.channels, kWarp * kPack) * kWarp,
                    kConvolverThreads);
}

// A warp has one run. Threads that have no channels go through the motions, for its shuffles.
template <class T, int kDim>
class Convolver {
 public:
  __device__ Convolver(const DeltaLayer& layer, const TokenSpan* runs, int run_count,
                       const void* inputs_before)
      : layer_(layer) {
    const int across = (layer.channels + kWarp * kPack - 1) / (kWarp * kPack);
    const int warp = blockIdx.x * (kConvolverThreads / kWarp) + threadIdx.x / kWarp;
    number = warp / across;
    channel = (warp % across * kWarp + threadIdx.x % kWarp) * kPack;
    is_active = number < run_count && channel < layer.channels;
    if (!is_active) channel = 0;
    run = number < run_count ? read(runs + number) : TokenSpan{};
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      taps[i] = load<T, kDeltaTaps>(layer.convolution, (channel + i) * kDeltaTaps);
#pragma unroll
    for (int tap = 1; tap < kDeltaTaps; ++tap) {
      const int position = run.position + tap - kDeltaTaps;
      window[tap] = Values<>{};
      if (position >= 0) {
        window[tap] = input(tap - kDeltaTaps);
      } else if (inputs_before) {
        window[tap] = load<T>(inputs_before, in_state(kReach + position));
      }
    }
    left = read(layer.bounds + run.sequence + 1) - run.first;
    next_ = input(0);
  }

  // Goes on to the run's token of that number, and returns its sums.
  __device__ Values<> advance(int token) {
#pragma unroll
    for (int tap = 0; tap < kReach; ++tap) window[tap] = window[tap + 1];
    window[kReach] = next_;
    if (token + 1 < left) next_ = input(token + 1);
    Values<> sums{};
#pragma unroll
    for (int tap = 0; tap < kDeltaTaps; ++tap) {
      for (int i = 0; i < kPack; ++i) sums[i] += window[tap][i] * taps[i][tap];
    }
    return sums;
  }

  __device__ Index in_state(int row) const {
    return (Index{run.sequence} * kReach + row) * layer_.channels + channel;
  }
  __device__ int head() const { return channel / kDim; }
  __device__ bool is_value() const { return head() >= 2 * layer_.key_heads; }
  __device__ float length() const { return head() < layer_.key_heads ? rsqrtf(kDim) : 1; }

  // Over the head.
  __device__ static float dot(const Values<>& a, const Values<>& b) {
    float sum = 0;
    for (int i = 0; i < kPack; ++i) sum += a[i] * b[i];
    return reduce_lanes(sum, 1, kDim / kPack);
  }

  int number;
  TokenSpan run;
  // The sequence's tokens from the run's first on.
  int left;
  int channel;
  bool is_active;
  Values<kDeltaTaps> taps[kPack];
  Values<> window[kDeltaTaps];

 private:
  __device__ Values<> input(int token) const {
    return load<T>(layer_.projected, (run.first + token) * layer_.stride + channel);
  }

  const DeltaLayer& layer_;
  Values<> next_;
};

template <class T, int kDim>
__global__ void __launch_bounds__(kConvolverThreads) delta_convolution(DeltaConvolution args) {
  Convolver<T, kDim> own(args, args.runs, args.run_count, args.states.inputs_before);
  for (int token = 0; token < own.run.count; ++token) {
    Values<> out = own.advance(token);
    for (int i = 0; i < kPack; ++i) out[i] *= logistic(out[i]);
    const float inverse_length = rsqrtf(own.dot(out, out) + args.length_epsilon);
    for (int i = 0; i < kPack; ++i) out[i] *= own.is_value() ? 1 : own.length() * inverse_length;
    if (own.is_active)
      store<T>(args.mixed, Index{own.run.first + token} * args.channels + own.channel, out);
  }
  if (!args.states.inputs_after || !own.is_active || own.left > own.run.count) return;
#pragma unroll
  for (int row = 0; row < kReach; ++row)
    store<T>(args.states.inputs_after, own.in_state(row), own.window[row + 1]);
}

// Goes on to a token, and returns the gradient of its sums.
template <class T, int kDim>
__device__ Values<> advance_backward(const DeltaConvolutionBackward& args, Convolver<T, kDim>& own,
                                     int token) {
  const int copies = own.is_value() ? 1 : args.value_heads / args.key_heads;
  const int head =
      own.is_value() ? own.head() - 2 * args.key_heads : own.head() % args.key_heads * copies;
  const void* from = own.is_value() ? args.d_v : own.head() < args.key_heads ? args.d_q : args.d_k;
  const Index first =
      (Index{own.run.first + token} * args.value_heads + head) * kDim + own.channel % kDim;
  Values<> d = load<T>(from, first);
  const Values<> sums = own.advance(token);
  for (int copy = 1; copy < copies; ++copy) {
    const Values<> more = load<T>(from, first + copy * kDim);
    for (int i = 0; i < kPack; ++i) d[i] += more[i];
  }

  Values<> open;
  Values<> out;
  for (int i = 0; i < kPack; ++i) {
    open[i] = logistic(sums[i]);
    out[i] = sums[i] * open[i];
  }
  const float inverse_length = rsqrtf(own.dot(out, out) + args.length_epsilon);
  const float along = own.dot(out, d) * inverse_length * inverse_length;
  for (int i = 0; i < kPack; ++i) {
    if (!own.is_value()) d[i] = own.length() * inverse_length * (d[i] - along * out[i]);
    d[i] *= silu_slope(sums[i], open[i]);
  }
  return d;
}

// An input's gradient is whole once the thread is kReach tokens past it, so runs overlap by that.
template <class T, int kDim, bool kTrains>
__global__ void __launch_bounds__(kConvolverThreads)
    delta_convolution_backward(DeltaConvolutionBackward args) {
  Convolver<T, kDim> own(args, args.runs, args.run_count, nullptr);
  RowWriter<T> writer(args.d_projected);
  Values<> d_window[kDeltaTaps] = {};
  Values<kDeltaTaps> d_taps[kPack] = {};
  for (int token = 0; own.run.count > 0 && token < own.run.count + kReach; ++token) {
    const Values<> d = token < own.left ? advance_backward(args, own, token) : Values<>{};
#pragma unroll
    for (int tap = 0; tap < kDeltaTaps; ++tap) {
      for (int i = 0; i < kPack; ++i) {
        d_window[tap][i] = d[i] * own.taps[i][tap] + (tap < kReach ? d_window[tap + 1][i] : 0);
        if (kTrains && token < own.run.count) d_taps[i][tap] += d[i] * own.window[tap][i];
      }
    }
    if (own.is_active && token >= kReach)
      writer.put(own.run.first + token - kReach, own.channel, d_window[0]);
  }
  writer.finish();
  if constexpr (kTrains) {
    if (!own.is_active) return;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      store<float>(args.d_weight_parts,
                   (Index{own.number} * args.channels + own.channel + i) * kDeltaTaps, d_taps[i]);
    }
  }
}

}  // namespace

void launch(const DeltaConvolution& args, Stream stream) {
  with_head(args, [&](auto value, auto dim) {
    start(delta_convolution<decltype(value), decltype(dim)::value>,
          convolver_blocks(args, args.run_count), kConvolverThreads, stream, args);
  });
}

void launch(const DeltaConvolutionBackward& args, Stream stream) {
  with_head(args, [&](auto value, auto dim) {
    using T = decltype(value);
    constexpr int kDim = decltype(dim)::value;
    start(args.d_weight_parts ? delta_convolution_backward<T, kDim, true>
                              : delta_convolution_backward<T, kDim, false>,
          convolver_blocks(args, args.run_count), kConvolverThreads, stream, args);
  });
}

}  // namespace hone::kernels
