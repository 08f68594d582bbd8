// The parts of the delta rule that all chunks can do at once. A block has one value head of one.
#include "worker/kernels/delta_net.cuh"

namespace hone::kernels {
namespace {

// The gates of a chunk's tokens, in shared memory. Past the last token, nothing decays or is
// written.
template <int kChunk>
class ChunkGates {
 public:
  // The whole block must call it, and a barrier must follow.
  template <class T, int kDim>
  __device__ void make(const HeadOfChunk<T, kDim>& chunk) {
    const int row = threadIdx.x;
    if (row < kChunk) {
      own_[row] = row < chunk.span.count
                      ? gates_of<T>(chunk.args, chunk.span.first + row, chunk.head)
                      : TokenGates{};
    }
    __syncthreads();
    if (row >= kChunk) return;
    LogSum sum{};
    for (int i = 0; i <= row; ++i) {
      const float term = own_[i].log_decay < kLeastLog ? kLeastLog : own_[i].log_decay;
      const float coarse = rintf(term * 256) / 256;
      sum.coarse += coarse;
      sum.fine += term - coarse;
    }
    sums_[row] = sum;
  }

  __device__ const TokenGates& operator[](int row) const { return own_[row]; }
  // D, which is 0 above its diagonal.
  __device__ float between(int row, int column) const {
    return column <= row ? decay_across(sums_[column], sums_[row]) : 0;
  }
  __device__ float from_start(int row) const { return decay_across({}, sums_[row]); }
  __device__ float to_end(int row) const { return between(kChunk - 1, row); }

 private:
  static constexpr float kLeastLog = -128;

  // A running sum of log decays. Its coarse part is exact, so a difference of two keeps the digits
  // of a weak decay that follows a strong one.
  struct alignas(8) LogSum {
    float coarse;
    float fine;
  };

  __device__ static float decay_across(LogSum from, LogSum to) {
    return __expf((to.coarse - from.coarse) + (to.fine - from.fine));
  }

  TokenGates own_[kChunk];
  LogSum sums_[kChunk];
};

template <class T, int kDim>
struct SolveShared {
  static constexpr int kChunk = kDeltaChunk<T>;

  SharedMatrix<T, kChunk, kDim> q;
  SharedMatrix<T, kChunk, kDim> k;
  SharedMatrix<T, kChunk, kChunk> scores;
  // beta (K K' * D), of which only what is below the diagonal counts.
  SharedMatrix<float, kChunk, kChunk> overlaps;
  ChunkGates<kChunk> gates;
};

// A thread finds its row of (1 + overlaps)^-1 by substitution, in fp32 and in its registers.
template <class T, int kDim>
__device__ void write_solver_row(SolveShared<T, kDim>& shared, StoredRows<T> solver, int row) {
  constexpr int kChunk = kDeltaChunk<T>;
  constexpr int kAtOnce = 4;
  float inverse[kChunk];
#pragma unroll
  for (int j = 0; j < kChunk; ++j) inverse[j] = j == row ? 1 : 0;
#pragma unroll
  for (int i = kChunk - 1; i > 0; --i) {
#pragma unroll
    for (int j = 0; j < kChunk; j += kAtOnce) {
      if (j >= i) continue;
      const auto overlaps = get_values<kAtOnce>((*shared.overlaps).at(i, j));
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        if (j + n < i) inverse[j + n] -= inverse[i] * overlaps[n];
      }
    }
  }
#pragma unroll
  for (int j = 0; j < kChunk; j += kPack) {
    Values<> pack;
    for (int n = 0; n < kPack; ++n) pack[n] = inverse[j + n] * shared.gates[j + n].beta;
    store<T>(solver.first, row * solver.stride + j, pack);
  }
}

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads) delta_solve(DeltaSolve args) {
  constexpr int kChunk = kDeltaChunk<T>;
  auto& shared = *static_cast<SolveShared<T, kDim>*>(shared_memory());
  const HeadOfChunk<T, kDim> chunk(args, blockIdx.x / args.value_heads,
                                   blockIdx.x % args.value_heads);
  BlockCopy<T, kChunk, kDim> q;
  BlockCopy<T, kChunk, kDim> k;
  q.fetch(chunk.q());
  k.fetch(chunk.k());
  shared.gates.make(chunk);
  q.put(*shared.q);
  k.put(*shared.k);
  __syncthreads();

  const auto put_decayed = [&](Staged<T> left, auto to, bool with_beta) {
    BlockSums<T, kChunk, kChunk> products;
    products.add_product(left, (*shared.k).transposed(), kDim);
    products.for_each_pair([&](Values<2>& pair, int row, int column) {
      for (int i = 0; i < 2; ++i) pair[i] *= shared.gates.between(row, column + i);
      put_values(to.at(row, column), pair, with_beta ? shared.gates[row].beta : 1);
    });
  };
  put_decayed(*shared.q, *shared.scores, false);
  put_decayed(*shared.k, *shared.overlaps, true);
  __syncthreads();

  BlockCopy<T, kChunk, kChunk>::send(*shared.scores, chunk.in(args.scores, 0, kChunk));
  const int row = threadIdx.x;
  if (row >= chunk.span.count) return;
  write(chunk.decays(row), ChunkDecays{shared.gates.from_start(row), shared.gates.to_end(row)});
  write_solver_row(shared, chunk.in(args.solvers, 0, kChunk), row);
}

// The gradients of a chunk's queries, keys and gates, once the scan has made those of V and of the
// memories. Below, dX is the gradient of X, and S and S+ are the memories before and after it.
template <class T, int kDim>
class ChunkBackward {
  static constexpr int kChunk = kDeltaChunk<T>;
  static constexpr int kSlice = std::min(kDim, 32);
  using KeySums = BlockSums<T, kChunk, kDim>;
  using PairSums = BlockSums<T, kChunk, kChunk>;
  using KeyCopy = BlockCopy<T, kChunk, kDim>;

  // What the products over the values' columns take, a slice of those at a time.
  struct Slices {
    SharedMatrix<T, kChunk, kSlice> d_read;
    SharedMatrix<T, kChunk, kSlice> d_v;
    SharedMatrix<T, kChunk, kSlice> written;
    SharedMatrix<T, kDim, kSlice> memory;
    SharedMatrix<T, kDim, kSlice> d_memory;
  };
  // And what takes their place afterwards.
  struct Keys {
    SharedMatrix<T, kChunk, kDim> q;
    SharedMatrix<T, kChunk, kDim> k;
    SharedMatrix<T, kChunk, kChunk> d_qk;
    SharedMatrix<T, kChunk, kChunk> d_kk;
    // The gradient of log D.
    float d_logs[kChunk][kChunk + 1];
    // In parts, those of log from_start, through Q S and through K S, and of log to_end.
    float d_starts[2][kChunk][KeySums::kAcross];
    float d_ends[kChunk][KeySums::kAcross];
    float d_v_along_written[kChunk];
  };

 public:
  struct Shared {
    union {
      Slices slices;
      Keys keys;
    };
    ChunkGates<kChunk> gates;
  };

  __device__ explicit ChunkBackward(const DeltaChunkBackward& args)
      : args_(args),
        chunk_(args, blockIdx.x / args.value_heads, blockIdx.x % args.value_heads),
        shared_(*static_cast<Shared*>(shared_memory())) {}

  __device__ void run() {
    multiply_slices();
    KeyCopy q;
    KeyCopy k;
    q.fetch(chunk_.q());
    k.fetch(chunk_.k());
    Keys& keys = shared_.keys;
    put_pairs();
    q.put(*keys.q);
    k.put(*keys.k);
    __syncthreads();

    through_memories();
    through_pairs();
    __syncthreads();
    d_q_.put(*keys.q);
    d_k_.put(*keys.k);
    spread_over_tokens();
    // Its barriers also stand between the puts and the sends.
    const float d_log_whole = reduce_block(memories_dot_) * shared_.gates.from_start(kChunk - 1);
    KeyCopy::send(*keys.q, chunk_.in(args_.d_q));
    KeyCopy::send(*keys.k, chunk_.in(args_.d_k));
    through_gates(d_log_whole);
  }

 private:
  __device__ void multiply_slices() {
    const bool is_first = chunk_.span.position == 0;
    const bool is_last = chunk_.chunk + 1 == read(args_.chunk_bounds + chunk_.span.sequence + 1);
    BlockCopy<T, kChunk, kSlice> d_read;
    BlockCopy<T, kChunk, kSlice> d_v;
    BlockCopy<T, kChunk, kSlice> written;
    BlockCopy<T, kDim, kSlice> memory;
    BlockCopy<T, kDim, kSlice> d_memory;
    const auto fetch = [&](int column) {
      const auto at_border = [&](const void* all, bool is_after, bool is_zero) {
        return StoredRows<const T>{
            static_cast<const T*>(all) + (is_zero ? 0 : chunk_.border(is_after) + column), kDim,
            is_zero ? 0 : kDim};
      };
      d_read.fetch(chunk_.of(args_.d_read, column));
      d_v.fetch(chunk_.of(args_.d_v, column));
      written.fetch(chunk_.of(args_.written, column));
      memory.fetch(at_border(args_.memories, false, is_first));
      d_memory.fetch(at_border(args_.d_memories, true, is_last));
    };
    fetch(0);
    shared_.gates.make(chunk_);

    Slices& slices = shared_.slices;
#pragma unroll 1
    for (int column = 0; column < kDim; column += kSlice) {
      d_read.put(*slices.d_read);
      d_v.put(*slices.d_v);
      written.put(*slices.written);
      memory.put(*slices.memory);
      d_memory.put(*slices.d_memory);
      __syncthreads();
      if (column + kSlice < kDim) fetch(column + kSlice);
      read_pairs_.add_product(*slices.d_read, (*slices.written).transposed(), kSlice);
      value_pairs_.add_product(*slices.d_v, (*slices.written).transposed(), kSlice);
      if (!is_first) {
        d_q_.add_product(*slices.d_read, (*slices.memory).transposed(), kSlice);
        d_k_.add_product(*slices.d_v, (*slices.memory).transposed(), kSlice);
      }
      if (!is_last)
        d_k_writing_.add_product(*slices.written, (*slices.d_memory).transposed(), kSlice);
      for_each_pack<kDim, kSlice>([&](int row, int first) {
        const Values<> values = get_values<kPack>((*slices.memory).at(row, first));
        const Values<> d = get_values<kPack>((*slices.d_memory).at(row, first));
        for (int i = 0; i < kPack; ++i) memories_dot_ += values[i] * d[i];
      });
      __syncthreads();
    }
  }

  __device__ void put_pairs() {
    Keys& keys = shared_.keys;
    read_pairs_.for_each_pair([&](Values<2>& pair, int row, int column) {
      for (int i = 0; i < 2; ++i) pair[i] *= shared_.gates.between(row, column + i);
    });
    value_pairs_.for_each_pair([&](Values<2>& pair, int row, int column) {
      for (int i = 0; i < 2; ++i) {
        if (column + i == row) keys.d_v_along_written[row] = pair[i];
        pair[i] *= column + i == row ? 0 : -shared_.gates.between(row, column + i);
      }
    });
    read_pairs_.put(*keys.d_qk);
    value_pairs_.put(*keys.d_kk);
  }

  __device__ void through_memories() {
    Keys& keys = shared_.keys;
    d_q_.scale_rows([&](int row) { return shared_.gates.from_start(row); });
    d_k_.scale_rows([&](int row) { return -shared_.gates.from_start(row); });
    d_k_writing_.scale_rows([&](int row) { return shared_.gates.to_end(row); });
    d_q_.put_row_dots(*keys.q, keys.d_starts[0]);
    d_k_.put_row_dots(*keys.k, keys.d_starts[1]);
    d_k_writing_.put_row_dots(*keys.k, keys.d_ends);
    d_k_.add(d_k_writing_);
  }

  __device__ void through_pairs() {
    Keys& keys = shared_.keys;
    const auto weigh = [&](Staged<T> left, Staged<T> d_products, bool adds) {
      PairSums products;
      products.add_product(left, (*keys.k).transposed(), kDim);
      products.for_each_pair([&](Values<2>& pair, int row, int column) {
        const Values<2> d = get_values<2>(d_products.at(row, column));
        float* d_logs = &keys.d_logs[row][column];
        for (int i = 0; i < 2; ++i) d_logs[i] = pair[i] * d[i] + (adds ? d_logs[i] : 0);
      });
    };
    weigh(*keys.q, *keys.d_qk, false);
    weigh(*keys.k, *keys.d_kk, true);
    d_q_.add_product(*keys.d_qk, *keys.k, kChunk);
    d_k_.add_product((*keys.d_qk).transposed(), *keys.q, kChunk);
    d_k_.add_product(*keys.d_kk, *keys.k, kChunk);
    d_k_.add_product((*keys.d_kk).transposed(), *keys.k, kChunk);
  }

  // A token's decay is part of every decay across it. Each row of `d_logs` becomes what its own
  // decays give to each token's. Nothing is added only to be taken away again, which would drown
  // the small gradient of a strong decay.
  __device__ void spread_over_tokens() {
    Keys& keys = shared_.keys;
    const int row = threadIdx.x;
    if (row >= kChunk) return;
    float from_before = 0;
    float to_end = 0;
    for (int part = 0; part < KeySums::kAcross; ++part) {
      from_before += keys.d_starts[0][row][part] + keys.d_starts[1][row][part];
      to_end += keys.d_ends[row][part];
    }
    for (int token = 0; token < kChunk; ++token) {
      const float from_token = keys.d_logs[row][token];
      keys.d_logs[row][token] = token <= row ? from_before : to_end;
      from_before += from_token;
    }
  }

  __device__ void through_gates(float d_log_whole) {
    const int token = threadIdx.x;
    Values<2> d_weights{};
    if (token < chunk_.span.count) {
      float d_log = d_log_whole;
      for (int row = 0; row < kChunk; ++row) d_log += shared_.keys.d_logs[row][token];
      const TokenGates gates = shared_.gates[token];
      // Both u and the gradient of v are in proportion to beta.
      const float along = shared_.keys.d_v_along_written[token];
      write_gate(token, args_.b_column, gates.beta > 0 ? along / gates.beta * (1 - gates.beta) : 0);
      write_gate(token, args_.a_column, d_log * gates.slope);
      d_weights = {{d_log * gates.log_decay, d_log * gates.slope}};
    }
    if (!args_.d_decay_parts) return;
    for (int i = 0; i < 2; ++i) d_weights[i] = reduce_block(d_weights[i]);
    if (token == 0) store<float>(args_.d_decay_parts, Index{blockIdx.x} * 2, d_weights);
  }

  __device__ void write_gate(int token, int column, float d) const {
    const Rows& rows = args_.d_projected;
    store<T>(rows.values, (chunk_.span.first + token) * rows.stride + column + chunk_.head,
             Values<1>{{d}});
    if (rows.maxima) raise_to(rows.maxima + token, fabsf(static_cast<float>(static_cast<T>(d))));
  }

  const DeltaChunkBackward& args_;
  HeadOfChunk<T, kDim> chunk_;
  Shared& shared_;
  KeySums d_q_;             // At first dO S'.
  KeySums d_k_;             // At first dV S'.
  KeySums d_k_writing_;     // U dS+'
  PairSums read_pairs_;     // dO U'
  PairSums value_pairs_;    // dV U'
  float memories_dot_ = 0;  // This thread's part of the sum of S * dS+.
};

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads) delta_chunk_backward(DeltaChunkBackward args) {
  if constexpr (kCardHas<T>) ChunkBackward<T, kDim>(args).run();
}

}  // namespace

void launch(const DeltaSolve& args, Stream stream) {
  with_head(args, [&](auto value, auto dim) {
    using T = decltype(value);
    constexpr int kDim = decltype(dim)::value;
    start_with<T, SolveShared<T, kDim>>(delta_solve<T, kDim>,
                                        Index{args.chunk_count} * args.value_heads, stream, args);
  });
}

void launch(const DeltaChunkBackward& args, Stream stream) {
  with_head(args, [&](auto value, auto dim) {
    using T = decltype(value);
    constexpr int kDim = decltype(dim)::value;
    start_with<T, typename ChunkBackward<T, kDim>::Shared>(
        delta_chunk_backward<T, kDim>, Index{args.chunk_count} * args.value_heads, stream, args);
  });
}

}  // namespace hone::kernels
