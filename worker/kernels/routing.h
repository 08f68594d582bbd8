// The kernels that take tokens to their experts and back. kernels.h has their rules.
#pragma once

#include "worker/kernels/kernels.h"

namespace hone::kernels {

// A block of the router has this many warps. Each keeps its token's logits in shared memory, and a
// pick in each lane.
inline constexpr int kRouterWarps = 4;
inline constexpr int kMostExperts = 1024;
inline constexpr int kMostPicks = kWarp;

struct Router {
  Element element;
  std::int64_t tokens;
  int experts;  // Any number up to kMostExperts.
  int top_k;
  bool renormalises;
  const void* logits;
  std::int32_t* picks;  // [tokens, top_k]; the backward pass only reads these two.
  float* weights;
};

struct RouterForward : Router {
  int blocks;
  // [blocks * kRouterWarps, 2, experts], to be summed: the counts, and the probabilities.
  float* parts;
};

struct RouterBackward : Router {
  const float* d_weights;        // May be null.
  const float* d_probabilities;  // [experts]; may be null.
  void* d_logits;
};

// A stable sort by expert.
struct SortPicks {
  int count;  // Any number.
  int experts;
  const std::int32_t* picks;
  std::int32_t* rows;    // [count]: where each pick goes.
  std::int32_t* bounds;  // [experts + 1]
};

// What both directions between tokens and sorted rows have.
struct PickedRows {
  Element element;
  std::int64_t tokens;
  int top_k;
  int width;
  const std::int32_t* rows;  // [tokens, top_k]
  const float* weights;      // Likewise; null for ones.
};

// out[a pick's row] = its weight * x[its token]
struct SpreadRows : PickedRows {
  const void* x;
  std::int64_t x_stride;
  void* out;
  // Unless they are null, dots[pick] = x[its token] . others[its row].
  const void* others;
  float* dots;
};

// out[token] = the sum over its picks of weight * x[the pick's row]
struct SumRows : PickedRows {
  const void* x;
  void* out;
};

#if HONE_CUDA
void launch(const RouterForward& args, Stream stream);
void launch(const RouterBackward& args, Stream stream);
void launch(const SortPicks& args, Stream stream);
void launch(const SpreadRows& args, Stream stream);
void launch(const SumRows& args, Stream stream);
#endif

}  // namespace hone::kernels
