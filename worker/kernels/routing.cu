// The router fuses softmax, top k and the balancing loss's sums, with a warp for a token. The sort
// has a block for each expert, which finds its own picks. A token's sum is made by the thread that
// writes it. So nothing is atomic, and every order is fixed.
#include "worker/kernels/device.cuh"
#include "worker/kernels/routing.h"

namespace hone::kernels {
namespace {

constexpr int kRouterThreads = kRouterWarps * kWarp;

__device__ int own_lane() { return static_cast<int>(threadIdx.x) % kWarp; }

// Visits the experts that this lane looks after.
template <class Visit>
__device__ void for_own_experts(const Router& args, const Visit& visit) {
#pragma unroll 1
  for (int expert = own_lane(); expert < args.experts; expert += kWarp) visit(expert);
}

// Of one token. The whole warp must make it.
template <class T>
class RouterSoftmax {
 public:
  __device__ RouterSoftmax(const Router& args, Index token)
      : logits_(static_cast<const T*>(args.logits) + token * args.experts) {
    for_own_experts(args, [&](int expert) { peak_ = fmaxf(peak_, logit(expert)); });
    peak_ = reduce_lanes(peak_, 1, kWarp, Max());
    for_own_experts(args, [&](int expert) { mass_ += expf(logit(expert) - peak_); });
    mass_ = reduce_lanes(mass_, 1, kWarp);
  }

  __device__ float logit(int expert) const { return static_cast<float>(read(logits_ + expert)); }
  __device__ float probability(int expert) const { return expf(logit(expert) - peak_) / mass_; }

 private:
  const T* logits_;
  float peak_ = -INFINITY;
  float mass_ = 0;
};

// The first expert with the largest of `left`, in which NaN marks those that are taken.
__device__ int best_of(const Router& args, const float* left) {
  float best = -INFINITY;
  for_own_experts(args, [&](int expert) { best = fmaxf(best, left[expert]); });
  best = reduce_lanes(best, 1, kWarp, Max());
  int first = args.experts;
  for_own_experts(args, [&](int expert) {
    if (left[expert] == best && expert < first) first = expert;
  });
  return reduce_lanes(first, 1, kWarp, [](int a, int b) { return a < b ? a : b; });
}

template <class T>
__global__ void __launch_bounds__(kRouterThreads) router_forward(RouterForward args) {
  // A lane touches only its own experts' entries.
  float* const left = static_cast<float*>(shared_memory()) + threadIdx.x / kWarp * 3 * args.experts;
  float* const counts = left + args.experts;
  float* const sums = counts + args.experts;
  for_own_experts(args, [&](int expert) { counts[expert] = sums[expert] = 0; });

  const Index warp = thread_index() / kWarp;
#pragma unroll 1
  for (Index token = warp; token < args.tokens; token += args.blocks * kRouterWarps) {
    const RouterSoftmax<T> softmax(args, token);
    for_own_experts(args, [&](int expert) {
      // A logit that is NaN, as after an overflow in fp16, ranks first. The picks stay valid.
      left[expert] = fminf(softmax.logit(expert), INFINITY);
      sums[expert] += softmax.probability(expert);
    });
    int own_pick = 0;
    for (int place = 0; place < args.top_k; ++place) {
      const int pick = best_of(args, left);
      if (place == own_lane()) own_pick = pick;
      if (pick % kWarp != own_lane()) continue;
      left[pick] = NAN;
      counts[pick] += 1;
    }
    const bool has_pick = own_lane() < args.top_k;
    float weight = has_pick ? softmax.probability(own_pick) : 0;
    if (args.renormalises) weight /= reduce_lanes(weight, 1, kWarp);
    if (!has_pick) continue;
    write(args.picks + token * args.top_k + own_lane(), own_pick);
    write(args.weights + token * args.top_k + own_lane(), weight);
  }
  for_own_experts(args, [&](int expert) {
    write(args.parts + 2 * warp * args.experts + expert, counts[expert]);
    write(args.parts + (2 * warp + 1) * args.experts + expert, sums[expert]);
  });
}

template <class T>
__global__ void __launch_bounds__(kRouterThreads) router_backward(RouterBackward args) {
  const Index token = thread_index() / kWarp;
  if (token >= args.tokens) return;
  const RouterSoftmax<T> softmax(args, token);
  const auto d_probability = [&](int expert) {
    return args.d_probabilities ? read(args.d_probabilities + expert) : 0;
  };
  float along_all = 0;
  for_own_experts(
      args, [&](int expert) { along_all += softmax.probability(expert) * d_probability(expert); });
  along_all = reduce_lanes(along_all, 1, kWarp);

  const Index first = token * args.top_k;
  const Index end = args.d_weights ? first + args.top_k : first;
  float along_picks = 0;
  for (Index pick = first; pick < end; ++pick)
    along_picks += read(args.weights + pick) * read(args.d_weights + pick);
  // Renormalised weights are a softmax over the picks alone.
  if (!args.renormalises) {
    along_all += along_picks;
    along_picks = 0;
  }

  for_own_experts(args, [&](int expert) {
    float d_logit = softmax.probability(expert) * (d_probability(expert) - along_all);
    for (Index pick = first; pick < end; ++pick) {
      if (read(args.picks + pick) == expert)
        d_logit += read(args.weights + pick) * (read(args.d_weights + pick) - along_picks);
    }
    write(static_cast<T*>(args.d_logits) + token * args.experts + expert, static_cast<T>(d_logit));
  });
}

// The pack of picks from `first` on. Those past the last come after every expert.
__device__ Stored<std::int32_t, kPack> picks_from(const SortPicks& args, int first) {
  using Picks = Stored<std::int32_t, kPack>;
  if (first + kPack <= args.count) return read(reinterpret_cast<const Picks*>(args.picks + first));
  Picks picks;
#pragma unroll
  for (int i = 0; i < kPack; ++i)
    picks.at[i] = first + i < args.count ? read(args.picks + first + i) : args.experts;
  return picks;
}

__global__ void __launch_bounds__(kThreads) sort_picks(SortPicks args) {
  const int expert = static_cast<int>(blockIdx.x);
  const int thread = static_cast<int>(threadIdx.x);
  const int share = (args.count + kThreads * kPack - 1) / (kThreads * kPack) * kPack;
  const int begin = thread * share;
  const int end = begin + share < args.count ? begin + share : args.count;

  int earlier = 0;
  int own = 0;
  for (int first = begin; first < end; first += kPack) {
    for (const int pick : picks_from(args, first).at) {
      earlier += pick < expert;
      own += pick == expert;
    }
  }
  __shared__ int of_thread[kThreads];
  of_thread[thread] = own;
  int row = reduce_block(earlier);
  if (thread == 0) write(args.bounds + expert, row);
  for (int before = 0; before < thread; ++before) row += of_thread[before];
  if (thread == kThreads - 1 && expert == args.experts - 1)
    write(args.bounds + args.experts, args.count);

#pragma unroll 1
  for (int first = begin; first < end; first += kPack) {
    const auto picks = picks_from(args, first);
    int matches = 0;
    for (int i = 0; i < kPack; ++i) matches |= (picks.at[i] == expert) << i;
#pragma unroll 1
    for (; matches != 0; matches &= matches - 1)
      write(args.rows + first + __ffs(matches) - 1, row++);
  }
}

__device__ float weight_of(const PickedRows& args, Index pick) {
  return args.weights ? read(args.weights + pick) : 1;
}

// A warp for a pick.
template <class T>
__global__ void __launch_bounds__(kThreads) spread_rows(SpreadRows args) {
  const Index pick = thread_index() / kWarp;
  if (pick >= args.tokens * args.top_k) return;
  const Index from = pick / args.top_k * args.x_stride;
  const Index to = Index{read(args.rows + pick)} * args.width;
  const float weight = weight_of(args, pick);
  float dot = 0;
  for (int column = own_lane() * kPack; column < args.width; column += kWarp * kPack) {
    Values<> values = load<T>(args.x, from + column);
    if (args.dots) {
      const Values<> others = load<T>(args.others, to + column);
      for (int i = 0; i < kPack; ++i) dot += values[i] * others[i];
    }
    for (int i = 0; i < kPack; ++i) values[i] *= weight;
    store<T>(args.out, to + column, values);
  }
  if (!args.dots) return;
  dot = reduce_lanes(dot, 1, kWarp);
  if (own_lane() == 0) write(args.dots + pick, dot);
}

template <class T>
__global__ void __launch_bounds__(kThreads) sum_rows(SumRows args) {
  const Index offset = thread_index() * kPack;
  const Index token = offset / args.width;
  if (token >= args.tokens) return;
  const Index column = offset - token * args.width;
  Values<> sum{};
  for (Index pick = token * args.top_k; pick < (token + 1) * args.top_k; ++pick) {
    const Values<> values = load<T>(args.x, Index{read(args.rows + pick)} * args.width + column);
    const float weight = weight_of(args, pick);
    for (int i = 0; i < kPack; ++i) sum[i] += weight * values[i];
  }
  store<T>(args.out, offset, sum);
}

}  // namespace

void launch(const RouterForward& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    start(router_forward<decltype(value)>, args.blocks, kRouterThreads, stream, args,
          kRouterWarps * 3 * args.experts * static_cast<int>(sizeof(float)));
  });
}

void launch(const RouterBackward& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    start(router_backward<decltype(value)>, blocks_for(args.tokens, kRouterWarps), kRouterThreads,
          stream, args);
  });
}

void launch(const SortPicks& args, Stream stream) {
  start(sort_picks, args.experts, kThreads, stream, args);
}

void launch(const SpreadRows& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    start(spread_rows<decltype(value)>, blocks_for(args.tokens * args.top_k * kWarp), kThreads,
          stream, args);
  });
}

void launch(const SumRows& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    start(sum_rows<decltype(value)>, blocks_for(args.tokens * args.width / kPack), kThreads, stream,
          args);
  });
}

}  // namespace hone::kernels
