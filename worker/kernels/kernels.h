// Hone's CUDA kernels: raw pointers and a stream, and no header of CUDA or LibTorch. host.h runs
// some of the same arguments on a CPU.
//
// Matrices are 16-byte aligned and, unless they have a stride, contiguous. Their widths are
// multiples of kPack unless a comment says otherwise. `void` data is of the type `element`;
// arithmetic is fp32. A launch does not wait, and gives the same bytes every time.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "hone/build_settings.h"

namespace hone::kernels {

enum class Element { kFloat, kBFloat16, kHalf };
using Stream = void*;

// The elements that a thread moves at once.
inline constexpr int kPack = 8;
inline constexpr int kWarp = 32;
inline constexpr int kThreads = 256;

// The shared memory that a block may have, on a card of that compute capability.
constexpr int most_shared_bytes(int capability) {
  if (capability < 80) return 64 << 10;
  if (capability == 80) return 163 << 10;
  return capability / 10 == 9 || capability / 10 == 10 ? 227 << 10 : 99 << 10;
}

inline constexpr int kMaxima = 256;

// A matrix that a kernel writes and a linear layer reads next.
struct Rows {
  void* values;
  std::int64_t stride;
  // [kMaxima], zeros at first; may be null. The largest of them becomes the largest magnitude that
  // was written, which spares an FP8 cast a pass over the matrix.
  float* maxima;
};

// sum = x + residual; out = (sum - mean) * inverse_rms * (weight + offset) + bias. For RMSNorm
// it is RMSNorm, whose mean is taken as 0.
struct NormForward {
  Element element;
  std::int64_t rows;
  int width;
  float epsilon;
  float offset;
  const void* x;
  const void* residual;  // May be null, and then `sum` is not written.
  const void* weight;
  const void* bias;
  void* sum;
  Rows out;
  float* inverse_rms;  // [rows]
  float* mean;         // [rows]; null for RMSNorm.
};

struct NormBackward {
  Element element;
  std::int64_t rows;
  int width;
  int blocks;
  float offset;
  const void* d_out;
  const void* d_sum;  // May be null.
  std::int64_t d_sum_stride;
  const void* sum;
  const void* weight;
  const float* inverse_rms;
  const float* mean;
  Rows d_x;
  // [blocks, width] each, to be summed; null for what is frozen or missing.
  float* d_weight_parts;
  float* d_bias_parts;
};

// Splits the fused projection into q, k and v, and turns q and k, each head after its own RMSNorm
// if there are weights. head_dim is a multiple of 2 * kPack, and at most kLargestHead. The options
// are those of ops::HeadLayout.
inline constexpr int kLargestHead = 2 * kPack * kWarp;
struct Rotation {
  Element element;
  std::int64_t tokens;
  int heads;
  int kv_heads;
  int fused_heads;  // All that the projection has, of any role.
  int head_dim;
  int pairs;  // A multiple of kPack, and may be 0. The first 2 * pairs values of a head turn.
  float epsilon;
  float norm_offset;
  bool norms_values;
  bool values_are_keys;
  bool has_gate;
  const float* cos;  // [tokens, pairs]
  const float* sin;
  const void* q_weight;  // [head_dim]; with keys, both or neither.
  const void* k_weight;
  const void* qkv;  // The backward pass reads it only if there are weights.
};

struct RopeForward : Rotation {
  void* q;
  void* k;
  void* v;
  void* gate;
};

struct RopeBackward : Rotation {
  int blocks;
  const void* d_q;
  const void* d_k;
  const void* d_v;
  const void* d_gate;
  Rows d_qkv;
  // [parts, 2, head_dim], to be summed; may be null. A GPU has a part for each warp of each block,
  // and a CPU one for each block.
  float* d_weight_parts;
};

// The forms of ops::Gate. Each is up * gate * sigmoid(z), where z is the gate itself for SiLU,
// gate * (kGeluLinear + kGeluCubic * gate^2) for GELU, and kClampedSlope * gate for the last.
enum class Gate { kSilu, kGeluTanh, kClamped };
inline constexpr float kGeluLinear = 1.5957691216F;  // 2 * sqrt(2 / pi)
inline constexpr float kGeluCubic = 0.044715F * kGeluLinear;
inline constexpr float kClampedSlope = 1.702F;
inline constexpr float kClampedLimit = 7;

// Calls `body` with the form as a constant.
template <class Body>
void with_gate(Gate gate, const Body& body) {
  if (gate == Gate::kSilu) body(std::integral_constant<Gate, Gate::kSilu>());
  if (gate == Gate::kGeluTanh) body(std::integral_constant<Gate, Gate::kGeluTanh>());
  if (gate == Gate::kClamped) body(std::integral_constant<Gate, Gate::kClamped>());
}

struct SwigluForward {
  Element element;
  Gate form;
  std::int64_t rows;
  int width;  // Of `out`.
  const void* gate_up;
  Rows out;
};

struct SwigluBackward {
  Element element;
  Gate form;
  std::int64_t rows;
  int width;
  const void* gate_up;
  const void* d_out;
  Rows d_gate_up;
};

// out = x * sigmoid(gate).
struct SigmoidGate {
  Element element;
  std::int64_t rows;
  int width;
  const void* x;
  std::int64_t x_stride;
  const void* gate;
  std::int64_t gate_stride;
};

struct SigmoidGateForward : SigmoidGate {
  Rows out;
};

struct SigmoidGateBackward : SigmoidGate {
  const void* d_out;
  void* d_x;
  void* d_gate;
};

inline constexpr int kLabelFigures = 3;

// The loss of each row, and its gradient times `*scale` in place of the logits.
struct CrossEntropy {
  Element element;
  std::int64_t rows;
  int vocabulary;  // Any size.
  // Of the logits. If kPack divides it, what follows a row up to a whole pack may be overwritten.
  std::int64_t stride;
  float smoothing;
  // Unless it is 0, the loss is that of soft_cap * tanh(logits / soft_cap).
  float soft_cap;
  const std::int32_t* labels;
  const float* scale;  // Null leaves the logits as they are.
  void* logits;
  float* losses;
  // [rows], or null: further factors of the rows' gradients.
  const float* row_scales;
  // [rows, kLabelFigures], or null: the entropy, the mean logit, and 1 if no logit is above the
  // label's.
  float* figures;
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
  bool adds;  // To `out`, in place of writing over it.
};

// FP8 is E4M3, whose largest value is 448. Its matrices' widths are multiples of kFp8Pack.
inline constexpr int kFp8Pack = 16;
// With frexp's mantissa and exponent, 448 is 0.875 * 2^9. Smaller scales than the last are not
// used.
inline constexpr float kFp8TopMantissa = 0.875F;
inline constexpr int kFp8TopExponent = 9;
inline constexpr int kFp8LeastExponent = -100;

// The least power of two that brings every value within FP8's range; NaN if one is infinite.
struct Fp8Scale {
  Element element;
  std::int64_t count;
  int blocks;
  const void* x;  // Null if `parts` already holds its maxima.
  float* parts;   // [blocks]
  float* scale;
};

// x / *scale in FP8, as it lies and transposed.
struct Fp8Cast {
  Element element;
  std::int64_t rows;
  int width;
  const void* x;
  const float* scale;
  void* straight;    // [rows, width]; may be null.
  void* transposed;  // [width, rows filled up with zeros to a multiple of kFp8Pack]; may be null.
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

// The values of an 8-bit code share a scale in groups of this many, and those of NF4 in blocks.
inline constexpr int kCodeGroup = 256;
inline constexpr int kNf4Block = 64;

// The same with moments in 8 bits; `mean` and `mean_square` are then null.
struct AdamW8Bit : AdamW {
  struct Moment {
    std::uint8_t* codes;  // Filled up to whole groups.
    float* scales;        // [groups]
    const float* table;   // [256], ascending.
  };
  Moment first;
  Moment second;
};

struct Card {
  std::string name;
  std::int64_t memory_bytes;
  // As 75 for 7.5.
  int capability;
  int multiprocessors;
  std::array<unsigned char, 16> uuid;
};

#if HONE_CUDA

void launch(const NormForward& args, Stream stream);
void launch(const NormBackward& args, Stream stream);
void launch(const RopeForward& args, Stream stream);
void launch(const RopeBackward& args, Stream stream);
void launch(const SwigluForward& args, Stream stream);
void launch(const SwigluBackward& args, Stream stream);
void launch(const SigmoidGateForward& args, Stream stream);
void launch(const SigmoidGateBackward& args, Stream stream);
void launch(const CrossEntropy& args, Stream stream);
void launch(const Dropout& args, Stream stream);
void launch(const Fp8Scale& args, Stream stream);
void launch(const Fp8Cast& args, Stream stream);
void launch(const SumOfSquares& args, Stream stream);
void launch(const AdamW& args, Stream stream);
void launch(const AdamW8Bit& args, Stream stream);

std::optional<Card> find_card(int index);
// Such as `CUDA 13.0`: the newest that the driver runs.
std::string describe_driver();

#else

template <class Args>
void launch(const Args& /*args*/, Stream /*stream*/) {
  throw std::logic_error("this build has no kernels");
}
inline std::optional<Card> find_card(int /*index*/) { return std::nullopt; }
inline std::string describe_driver() { return "no CUDA"; }

#endif

}  // namespace hone::kernels
