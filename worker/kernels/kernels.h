// Hone's CUDA kernels: raw pointers and a stream, and no header of CUDA or LibTorch.
//
// Matrices are contiguous and 16-byte aligned, and their widths are multiples of kPack unless a
// comment says otherwise. `void` data is of the type `element`; arithmetic is fp32. A launch does
// not wait, and gives the same bytes every time.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

#include "hone/build_settings.h"

namespace hone::kernels {

enum class Element { kFloat, kBFloat16, kHalf };
using Stream = void*;

// The elements that a thread moves at once.
inline constexpr int kPack = 8;
inline constexpr int kWarp = 32;
inline constexpr int kThreads = 256;

// sum = x + residual; out = sum * inverse_rms * weight.
struct NormForward {
  Element element;
  std::int64_t rows;
  int width;
  float epsilon;
  const void* x;
  const void* residual;  // May be null, and then `sum` is not written.
  const void* weight;
  void* sum;
  void* out;
  float* inverse_rms;  // [rows]
};

struct NormBackward {
  Element element;
  std::int64_t rows;
  int width;
  int blocks;
  const void* d_out;
  const void* d_sum;  // May be null.
  const void* sum;
  const void* weight;
  const float* inverse_rms;
  void* d_x;
  float* d_weight_parts;  // [blocks, width], to be summed; null if the weight is frozen.
};

// Splits the fused projection into q, k and v, and turns q and k, each head after its own RMSNorm
// if there are weights. head_dim is a multiple of 2 * kPack, and at most kLargestHead.
inline constexpr int kLargestHead = 2 * kPack * kWarp;
struct Rotation {
  Element element;
  std::int64_t tokens;
  int heads;
  int kv_heads;
  int head_dim;
  float epsilon;
  const float* cos;  // [tokens, head_dim / 2]
  const float* sin;
  const void* q_weight;  // [head_dim]; both or neither.
  const void* k_weight;
  const void* qkv;  // The backward pass reads it only if there are weights.
};

struct RopeForward : Rotation {
  void* q;
  void* k;
  void* v;
};

struct RopeBackward : Rotation {
  int blocks;
  const void* d_q;
  const void* d_k;
  const void* d_v;
  void* d_qkv;
  float* d_weight_parts;  // [blocks * kThreads / kWarp, 2, head_dim], to be summed; may be null.
};

// out = silu(gate) * up, for rows of [gate | up].
struct SwigluForward {
  Element element;
  std::int64_t rows;
  int width;  // Of `out`.
  const void* gate_up;
  void* out;
};

struct SwigluBackward {
  Element element;
  std::int64_t rows;
  int width;
  const void* gate_up;
  const void* d_out;
  void* d_gate_up;
};

// The loss of each row, and its gradient times `*scale` in place of the logits.
struct CrossEntropy {
  Element element;
  std::int64_t rows;
  int vocabulary;  // Any size.
  float smoothing;
  const std::int32_t* labels;
  const float* scale;  // Null leaves the logits as they are.
  void* logits;
  float* losses;
};

// Keeps a value, times `gain`, where scramble(row_keys[row] ^ scramble(column + site)) is at least
// `threshold`, both read as signed.
inline constexpr std::uint32_t kScrambleFirst = 0x7feb352d;
inline constexpr std::uint32_t kScrambleSecond = 0x846ca68b;
struct Dropout {
  Element element;
  std::int64_t rows;
  int width;
  std::uint32_t site;
  std::int32_t threshold;
  float gain;
  const std::int32_t* row_keys;
  const void* x;
  void* out;
};

struct SumOfSquares {
  std::int64_t count;
  int blocks;
  const float* values;
  double* parts;  // [blocks], to be summed.
};

// One AdamW update, unless `*skip`. It clears the gradient in either case.
struct AdamW {
  Element element;
  std::int64_t count;
  double beta1;
  double beta2;
  float epsilon;
  float weight_decay;
  // On the device, so that the host need not know them.
  const float* rate;
  const float* divisor;  // Of the gradient: the loss scale and clipping in one.
  const float* number;   // Of this update, from 1.
  const float* skip;
  float* master;
  float* gradient;
  float* mean;
  float* mean_square;
  void* working;  // The copy that products use; null if that is `master`.
};

struct Card {
  std::string name;
  std::int64_t memory_bytes;
  // Ampere or later, which bf16, flash attention and these kernels all need.
  bool tuned;
  std::array<unsigned char, 16> uuid;
};

#if HONE_CUDA

void launch(const NormForward& args, Stream stream);
void launch(const NormBackward& args, Stream stream);
void launch(const RopeForward& args, Stream stream);
void launch(const RopeBackward& args, Stream stream);
void launch(const SwigluForward& args, Stream stream);
void launch(const SwigluBackward& args, Stream stream);
void launch(const CrossEntropy& args, Stream stream);
void launch(const Dropout& args, Stream stream);
void launch(const SumOfSquares& args, Stream stream);
void launch(const AdamW& args, Stream stream);

std::optional<Card> find_card(int index);
// True only where the tests link the kernels' source compiled for the CPU.
bool run_on_host();

#else

template <class Args>
void launch(const Args& /*args*/, Stream /*stream*/) {
  throw std::logic_error("this build has no kernels");
}
inline std::optional<Card> find_card(int /*index*/) { return std::nullopt; }
inline bool run_on_host() { return false; }

#endif

}  // namespace hone::kernels
