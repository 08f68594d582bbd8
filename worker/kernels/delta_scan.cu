// The parts of the delta rule that go from chunk to chunk. A memory's columns do not depend on each
// other, so a block has a slice of them, for one head of one sequence. It holds that in its
// registers throughout, and fetches the next chunk while it multiplies.
#include "worker/kernels/delta_net.cuh"

namespace hone::kernels {
namespace {

template <class T, int kDim>
inline constexpr int kScanSlice = std::min<int>(kDim, 64 / sizeof(T));

template <class T, int kDim>
Index scan_blocks(const DeltaLayer& layer) {
  return Index{layer.sequences} * layer.value_heads * (kDim / kScanSlice<T, kDim>);
}

template <class T, int kDim>
struct ScanShared {
  static constexpr int kChunk = kDeltaChunk<T>;
  static constexpr int kSlice = kScanSlice<T, kDim>;

  SharedMatrix<T, kChunk, kDim> q;
  SharedMatrix<T, kChunk, kDim> k;
  SharedMatrix<T, kChunk, kChunk> solver;
  SharedMatrix<T, kChunk, kChunk> scores;
  SharedMatrix<T, kDim, kSlice> memory;
  // These two, and `q` once it has served, take what passes from one product to the next.
  SharedMatrix<T, kChunk, kSlice> first;
  SharedMatrix<T, kChunk, kSlice> second;
  ChunkDecays decays[kChunk];
};

// A block's share of the work.
template <class T, int kDim>
struct ScanSlice {
  static constexpr int kChunk = kDeltaChunk<T>;
  static constexpr int kSlice = kScanSlice<T, kDim>;
  using Chunk = HeadOfChunk<T, kDim>;
  using MemorySums = BlockSums<T, kDim, kSlice>;
  using MemoryCopy = BlockCopy<T, kDim, kSlice>;
  using TokenSums = BlockSums<T, kChunk, kSlice>;
  using TokenCopy = BlockCopy<T, kChunk, kSlice>;

  int column;
  int head;
  int sequence;
  int first_chunk;
  int last_chunk;

  __device__ explicit ScanSlice(const DeltaChunks& args)
      : column(blockIdx.x % (kDim / kSlice) * kSlice),
        head(blockIdx.x / (kDim / kSlice) % args.value_heads),
        sequence(blockIdx.x / (kDim / kSlice) / args.value_heads),
        first_chunk(read(args.chunk_bounds + sequence)),
        last_chunk(read(args.chunk_bounds + sequence + 1) - 1) {}

  __device__ StoredRows<T> in_memory(void* all, Index start) const {
    return {static_cast<T*>(all) + start + column, kDim, kDim};
  }
};

// A chunk's keys and decays, and a slice of a matrix with a row for each token, on their way.
template <class T, int kDim>
class KeysAndSlice {
  static constexpr int kChunk = kDeltaChunk<T>;

 public:
  __device__ void fetch(const HeadOfChunk<T, kDim>& chunk, StoredRows<const T> slice) {
    k_.fetch(chunk.k());
    slice_.fetch(slice);
    // Past the last token nothing decays.
    const int row = threadIdx.x;
    if (row < kChunk)
      decays_ = read(chunk.decays(row < chunk.span.count ? row : chunk.span.count - 1));
  }
  template <class Shared>
  __device__ void put(Shared& shared) const {
    k_.put(*shared.k);
    slice_.put(*shared.first);
    if (threadIdx.x < kChunk) shared.decays[threadIdx.x] = decays_;
  }

 private:
  BlockCopy<T, kChunk, kDim> k_;
  BlockCopy<T, kChunk, kScanSlice<T, kDim>> slice_;
  ChunkDecays decays_{};
};

// The same with all else that a ScanShared has of a chunk.
template <class T, int kDim>
class WholeChunk {
  static constexpr int kChunk = kDeltaChunk<T>;

 public:
  __device__ void fetch(const HeadOfChunk<T, kDim>& chunk, StoredRows<const T> slice) {
    keys_.fetch(chunk, slice);
    q_.fetch(chunk.q());
    solver_.fetch(chunk.of(chunk.args.solvers, 0, kChunk));
    scores_.fetch(chunk.of(chunk.args.scores, 0, kChunk));
  }
  __device__ void put(ScanShared<T, kDim>& shared) const {
    keys_.put(shared);
    q_.put(*shared.q);
    solver_.put(*shared.solver);
    scores_.put(*shared.scores);
  }

 private:
  KeysAndSlice<T, kDim> keys_;
  BlockCopy<T, kChunk, kDim> q_;
  BlockCopy<T, kChunk, kChunk> solver_;
  BlockCopy<T, kChunk, kChunk> scores_;
};

// From V in `first` and S in `memory`, it leaves O in `first` and U in `second`, and moves S on.
template <class T, int kDim, class Own = ScanSlice<T, kDim>>
__device__ void scan_chunk(ScanShared<T, kDim>& shared, typename Own::MemorySums& memory) {
  typename Own::TokenSums recalled;
  typename Own::TokenSums out;
  recalled.add_product(*shared.k, *shared.memory, kDim);
  out.add_product(*shared.q, *shared.memory, kDim);
  out.scale_rows([&](int row) { return shared.decays[row].from_start; });
  recalled.for_each_pair([&](Values<2>& pair, int row, int column) {
    Values<2> v = get_values<2>((*shared.first).at(row, column));
    for (int i = 0; i < 2; ++i) v[i] -= shared.decays[row].from_start * pair[i];
    put_values((*shared.first).at(row, column), v);
  });
  __syncthreads();

  const Staged<T> lasting = *shared.q;
  typename Own::TokenSums written;
  written.add_product(*shared.solver, *shared.first, Own::kChunk);
  written.put(*shared.second);
  written.scale_rows([&](int row) { return shared.decays[row].to_end; });
  written.put(lasting);
  __syncthreads();

  out.add_product(*shared.scores, *shared.second, Own::kChunk);
  out.put(*shared.first);
  memory.scale(shared.decays[Own::kChunk - 1].from_start);
  memory.add_product((*shared.k).transposed(), lasting, Own::kChunk);
}

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads) delta_scan(DeltaScan args) {
  using Own = ScanSlice<T, kDim>;
  auto& shared = *static_cast<ScanShared<T, kDim>*>(shared_memory());
  const Own own(args);
  const Index in_state =
      (Index{own.sequence} * args.value_heads + own.head) * kDim * kDim + own.column;
  typename Own::MemorySums memory;
  if (args.states.memory_before) {
    memory.for_each_pair([&](Values<2>& pair, int row, int column) {
      pair = load<float, 2>(args.states.memory_before, in_state + row * kDim + column);
    });
  }

  WholeChunk<T, kDim> coming;
  const auto fetch = [&](int number) {
    const typename Own::Chunk chunk(args, number, own.head);
    coming.fetch(chunk, chunk.v(own.column));
  };
  fetch(own.first_chunk);
  for (int number = own.first_chunk; number <= own.last_chunk; ++number) {
    const typename Own::Chunk chunk(args, number, own.head);
    coming.put(shared);
    memory.put(*shared.memory);
    __syncthreads();
    if (number < own.last_chunk) fetch(number + 1);
    scan_chunk(shared, memory);
    __syncthreads();
    Own::TokenCopy::send(*shared.first, chunk.in(args.read, own.column));
    if (args.written) Own::TokenCopy::send(*shared.second, chunk.in(args.written, own.column));
    __syncthreads();
  }

  if (!args.states.memory_after) return;
  memory.for_each_pair([&](Values<2>& pair, int row, int column) {
    store<float>(args.states.memory_after, in_state + row * kDim + column, pair);
  });
}

template <class T, int kDim>
struct RemakeShared {
  SharedMatrix<T, kDeltaChunk<T>, kDim> k;
  SharedMatrix<T, kDeltaChunk<T>, kScanSlice<T, kDim>> first;
  SharedMatrix<T, kDim, kScanSlice<T, kDim>> memory;
  ChunkDecays decays[kDeltaChunk<T>];
};

// The memory at each border, from U.
template <class T, int kDim>
__global__ void __launch_bounds__(kThreads) delta_memories(DeltaScanBackward args) {
  using Own = ScanSlice<T, kDim>;
  auto& shared = *static_cast<RemakeShared<T, kDim>*>(shared_memory());
  const Own own(args);
  typename Own::MemorySums memory;
  KeysAndSlice<T, kDim> coming;
  const auto fetch = [&](int number) {
    if (number == own.last_chunk) return;
    const typename Own::Chunk chunk(args, number, own.head);
    coming.fetch(chunk, chunk.of(args.written, own.column));
  };
  fetch(own.first_chunk);
  for (int number = own.first_chunk; number < own.last_chunk; ++number) {
    const typename Own::Chunk chunk(args, number, own.head);
    coming.put(shared);
    __syncthreads();
    fetch(number + 1);
    for_each_pack<Own::kChunk, Own::kSlice>([&](int row, int column) {
      T* pack = (*shared.first).at(row, column);
      put_values(pack, get_values<kPack>(pack), shared.decays[row].to_end);
    });
    __syncthreads();
    memory.scale(shared.decays[Own::kChunk - 1].from_start);
    memory.add_product((*shared.k).transposed(), *shared.first, Own::kChunk);
    memory.put(*shared.memory);
    __syncthreads();
    Own::MemoryCopy::send(*shared.memory, own.in_memory(args.memories, chunk.border(true)));
  }
}

// From O's gradient in `first` and that of the later S in `memory`, it leaves V's gradient in `q`,
// and moves that of S back.
template <class T, int kDim, class Own = ScanSlice<T, kDim>>
__device__ void scan_chunk_backward(ScanShared<T, kDim>& shared,
                                    typename Own::MemorySums& d_memory) {
  typename Own::TokenSums d_written;
  d_written.add_product(*shared.k, *shared.memory, kDim);
  d_written.scale_rows([&](int row) { return shared.decays[row].to_end; });
  d_written.add_product((*shared.scores).transposed(), *shared.first, Own::kChunk);
  for_each_pack<Own::kChunk, Own::kSlice>([&](int row, int column) {
    put_values((*shared.second).at(row, column), get_values<kPack>((*shared.first).at(row, column)),
               shared.decays[row].from_start);
  });
  __syncthreads();

  d_written.put(*shared.first);
  d_memory.scale(shared.decays[Own::kChunk - 1].from_start);
  d_memory.add_product((*shared.q).transposed(), *shared.second, Own::kChunk);
  __syncthreads();

  typename Own::TokenSums d_v;
  d_v.add_product((*shared.solver).transposed(), *shared.first, Own::kChunk);
  d_v.put(*shared.q);
  d_v.scale_rows([&](int row) { return -shared.decays[row].from_start; });
  d_v.put(*shared.second);
  __syncthreads();

  d_memory.add_product((*shared.k).transposed(), *shared.second, Own::kChunk);
}

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads) delta_scan_backward(DeltaScanBackward args) {
  using Own = ScanSlice<T, kDim>;
  auto& shared = *static_cast<ScanShared<T, kDim>*>(shared_memory());
  const Own own(args);
  typename Own::MemorySums d_memory;
  WholeChunk<T, kDim> coming;
  const auto fetch = [&](int number) {
    const typename Own::Chunk chunk(args, number, own.head);
    coming.fetch(chunk, chunk.of(args.d_read, own.column));
  };
  fetch(own.last_chunk);
  for (int number = own.last_chunk; number >= own.first_chunk; --number) {
    const typename Own::Chunk chunk(args, number, own.head);
    coming.put(shared);
    d_memory.put(*shared.memory);
    __syncthreads();
    if (number > own.first_chunk) fetch(number - 1);
    if (number < own.last_chunk)
      Own::MemoryCopy::send(*shared.memory, own.in_memory(args.d_memories, chunk.border(true)));
    scan_chunk_backward(shared, d_memory);
    Own::TokenCopy::send(*shared.q, chunk.in(args.d_v, own.column));
    __syncthreads();
  }
}

// A warp has two packs of a memory's columns, and each pair of its lanes some of the rows.
constexpr int kStepColumns = 2 * kPack;

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads) delta_step(DeltaStep args) {
  constexpr int kPairs = kWarp / 2;
  const int warp = blockIdx.x * (kThreads / kWarp) + threadIdx.x / kWarp;
  const int item = warp / (kDim / kStepColumns);
  const int token = item / args.value_heads;
  if (token >= args.tokens) return;
  const int head = item % args.value_heads;
  const int first_row = threadIdx.x % kWarp / 2;
  const int column = warp % (kDim / kStepColumns) * kStepColumns + threadIdx.x % 2 * kPack;
  const auto in_state = [&](int i) {
    return (Index{item} * kDim + first_row + i * kPairs) * kDim + column;
  };
  const Index q_start =
      Index{token} * args.channels + head / (args.value_heads / args.key_heads) * kDim;
  const TokenGates gates = gates_of<T>(args, token, head);
  const float decay = expf(gates.log_decay);

  Values<> memory[kDim / kPairs] = {};
  float k[kDim / kPairs];
  Values<> recalled{};
#pragma unroll
  for (int i = 0; i < kDim / kPairs; ++i) {
    if (args.states.memory_before) memory[i] = load<float>(args.states.memory_before, in_state(i));
    k[i] = load<T, 1>(args.mixed, q_start + args.key_heads * kDim + first_row + i * kPairs)[0];
    for (int j = 0; j < kPack; ++j) recalled[j] += k[i] * memory[i][j];
  }
  Values<> written = load<T>(
      args.mixed, Index{token} * args.channels + (2 * args.key_heads + head) * kDim + column);
  for (int j = 0; j < kPack; ++j)
    written[j] = gates.beta * (written[j] - decay * reduce_lanes(recalled[j], 2, kWarp));

  Values<> out{};
#pragma unroll
  for (int i = 0; i < kDim / kPairs; ++i) {
    const float q = load<T, 1>(args.mixed, q_start + first_row + i * kPairs)[0];
    for (int j = 0; j < kPack; ++j) {
      memory[i][j] = decay * memory[i][j] + k[i] * written[j];
      out[j] += q * memory[i][j];
    }
  }
#pragma unroll
  for (int i = 0; i < kDim / kPairs; ++i)
    store<float>(args.states.memory_after, in_state(i), memory[i]);
  for (int j = 0; j < kPack; ++j) out[j] = reduce_lanes(out[j], 2, kWarp);
  if (first_row == 0) store<T>(args.read, Index{item} * kDim + column, out);
}

}  // namespace

void launch(const DeltaScan& args, Stream stream) {
  with_head(args, [&](auto value, auto dim) {
    using T = decltype(value);
    constexpr int kDim = decltype(dim)::value;
    start_with<T, ScanShared<T, kDim>>(delta_scan<T, kDim>, scan_blocks<T, kDim>(args), stream,
                                       args);
  });
}

void launch(const DeltaScanBackward& args, Stream stream) {
  with_head(args, [&](auto value, auto dim) {
    using T = decltype(value);
    constexpr int kDim = decltype(dim)::value;
    const Index blocks = scan_blocks<T, kDim>(args);
    start_with<T, RemakeShared<T, kDim>>(delta_memories<T, kDim>, blocks, stream, args);
    start_with<T, ScanShared<T, kDim>>(delta_scan_backward<T, kDim>, blocks, stream, args);
  });
}

void launch(const DeltaStep& args, Stream stream) {
  with_head(args, [&](auto value, auto dim) {
    start(delta_step<decltype(value), decltype(dim)::value>,
          blocks_for(Index{args.tokens} * args.value_heads * args.value_dim / kStepColumns * kWarp),
          kThreads, stream, args);
  });
}

}  // namespace hone::kernels
