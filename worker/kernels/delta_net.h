// The kernels of a gated delta net, under the rules of kernels.h. A CPU has others, in
// host_delta_net.h.
//
// For each value head there is a memory S of key_dim by value_dim. A token first lets it decay,
// then writes u = beta (v - k S) by S += k' u, and then reads o = q S. The kernels take a chunk of
// tokens at a time, as matrices with a row for each. If D[i][j] is the decay from token j to token
// i, `from_start` that from before the chunk and `to_end` that to its last token:
//
//   solver = (1 / beta + (K K' * D, below the diagonal))^-1     scores = Q K' * D
//   U = solver (V - from_start K S)
//   O = from_start Q S + scores U
//   S = (the whole chunk's decay) S + K' (to_end U)
//
// The backward pass is given U, so it makes each chunk's S again with one product.
#pragma once

#include "worker/kernels/kernels.h"

namespace hone::kernels {

// A layer and its input, as worker/ops/delta_net.h describes them.
struct DeltaLayer {
  Element element;
  int tokens;
  int sequences;
  int key_heads;
  int value_heads;
  int key_dim;
  int value_dim;
  int taps;
  // Of the queries, keys and values together, which is also the column at which z starts.
  int channels;
  int b_column;
  int a_column;
  float length_epsilon;
  float norm_epsilon;
  const std::int32_t* bounds;  // [sequences + 1], running totals from 0.
  const void* projected;
  std::int64_t stride;
  const void* convolution;
  const void* a_log;
  const void* dt_bias;
  const void* norm;
};

// What the sequences go on from, and what they leave. Any may be null.
struct DeltaStates {
  const void* inputs_before;  // [sequences, taps - 1, channels]
  void* inputs_after;
  const float* memory_before;  // [sequences, value_heads, key_dim, value_dim]
  float* memory_after;
};

// On a GPU there are this many taps, and key_dim and value_dim are both one of these sizes. The
// small one lets tiny models take the same path.
inline constexpr int kDeltaTaps = 4;
inline constexpr int kDeltaHead = 128;
inline constexpr int kSmallDeltaHead = 16;

// Longer chunks need more shared memory than a T4 has, but a T4 has no bf16.
constexpr int delta_chunk_size(Element element) { return element == Element::kBFloat16 ? 64 : 32; }
// The tokens that a thread convolves.
inline constexpr int kDeltaRun = 16;

// Neighbouring tokens of one sequence.
struct alignas(16) TokenSpan {
  std::int32_t first;
  std::int32_t count;
  std::int32_t sequence;
  std::int32_t position;  // Of the first, in its sequence.
};

struct alignas(8) ChunkDecays {
  float from_start;
  float to_end;
};

// mixed = silu(the convolution), with each query and key at its final length.
struct DeltaConvolution : DeltaLayer {
  int run_count;
  const TokenSpan* runs;  // Of at most kDeltaRun.
  void* mixed;            // [tokens, channels]
  DeltaStates states;
};

// What the kernels of the rule share. Each sequence has a chunk or more.
struct DeltaChunks : DeltaLayer {
  int chunk_count;
  const TokenSpan* chunks;
  const std::int32_t* chunk_bounds;  // [sequences + 1]
  const void* mixed;
  ChunkDecays* decays;  // [tokens, value_heads]
  void* solvers;  // [tokens, value_heads, chunk size]: each token's row of its chunk's matrix.
  void* scores;   // Likewise.
};

// Makes the decays, solvers and scores.
struct DeltaSolve : DeltaChunks {};

// U and O are [tokens, value_heads, value_dim], as their gradients are.
struct DeltaScan : DeltaChunks {
  void* written;  // U; may be null.
  void* read;     // O
  DeltaStates states;
};

// The same without chunks, where each sequence has one token and leaves its memory.
struct DeltaStep : DeltaLayer {
  const void* mixed;
  void* read;
  DeltaStates states;
};

// out = rms_norm(read) * silu(z)
struct DeltaNorm : DeltaLayer {
  const void* read;
  Rows out;
};

struct DeltaNormBackward : DeltaLayer {
  int blocks;
  const void* read;
  const void* d_out;
  void* d_read;
  Rows d_projected;     // It writes the columns of z.
  float* d_norm_parts;  // [blocks * warps of a block, value_dim], to be summed; may be null.
};

struct DeltaScanBackward : DeltaChunks {
  const void* written;
  const void* d_read;
  // [chunks - sequences, value_heads, key_dim, value_dim]: the memory at each border between two
  // chunks of a sequence, and its gradient.
  void* memories;
  void* d_memories;
  void* d_v;
};

// It goes on from what the scan wrote.
struct DeltaChunkBackward : DeltaScanBackward {
  // [tokens, value_heads, key_dim]: the value heads that share a key are still to be summed.
  void* d_q;
  void* d_k;
  Rows d_projected;      // It writes the columns of b and a.
  float* d_decay_parts;  // [chunks, value_heads, 2], for a_log and dt_bias; may be null.
};

struct DeltaConvolutionBackward : DeltaLayer {
  int run_count;
  const TokenSpan* runs;
  const void* d_q;
  const void* d_k;
  const void* d_v;
  Rows d_projected;       // It writes the first `channels` columns.
  float* d_weight_parts;  // [runs, channels, taps], to be summed; may be null.
};

#if HONE_CUDA

void launch(const DeltaConvolution& args, Stream stream);
void launch(const DeltaSolve& args, Stream stream);
void launch(const DeltaScan& args, Stream stream);
void launch(const DeltaStep& args, Stream stream);
void launch(const DeltaNorm& args, Stream stream);
void launch(const DeltaNormBackward& args, Stream stream);
void launch(const DeltaScanBackward& args, Stream stream);
void launch(const DeltaChunkBackward& args, Stream stream);
void launch(const DeltaConvolutionBackward& args, Stream stream);

#endif

}  // namespace hone::kernels
