// The RMSNorm of each of a delta net's heads, and its gate, in one kernel. A thread has a pack, and
// a head's threads are neighbours in a warp.
#include "worker/kernels/delta_net.cuh"

namespace hone::kernels {
namespace {

// Past the last pack it is the first head's again, so that the whole warp can shuffle.
template <class T, int kDim>
struct NormedPack {
  bool is_there;
  Index token;
  int column;
  Values<> normed;
  Values<> z;
  float inverse_rms;

  __device__ NormedPack(const DeltaLayer& layer, const void* read, Index pack) {
    constexpr int kLanes = kDim / kPack;
    is_there = pack / kLanes < Index{layer.tokens} * layer.value_heads;
    const auto head = static_cast<unsigned>(is_there ? pack / kLanes : 0);
    token = head / layer.value_heads;
    column = head % layer.value_heads * kDim + threadIdx.x % kLanes * kPack;
    normed = load<T>(read, token * layer.value_heads * kDim + column);
    z = load<T>(layer.projected, token * layer.stride + layer.channels + column);
    float squares = 0;
    for (int i = 0; i < kPack; ++i) squares += normed[i] * normed[i];
    inverse_rms = rsqrtf(reduce_lanes(squares, 1, kLanes) / kDim + layer.norm_epsilon);
    for (int i = 0; i < kPack; ++i) normed[i] *= inverse_rms;
  }
};

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads) delta_norm(DeltaNorm args) {
  const NormedPack<T, kDim> own(args, args.read, thread_index());
  Values<> out = load<T>(args.norm, own.column % kDim);
  for (int i = 0; i < kPack; ++i) out[i] *= own.normed[i] * own.z[i] * logistic(own.z[i]);
  RowWriter<T> writer(args.out);
  if (own.is_there) writer.put(own.token, own.column, out);
  writer.finish();
}

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads) delta_norm_backward(DeltaNormBackward args) {
  constexpr int kLanes = kDim / kPack;
  const Index width = Index{args.value_heads} * kDim;
  const Values<> weight = load<T>(args.norm, threadIdx.x % kLanes * kPack);
  Values<> d_weight{};
  RowWriter<T> writer(args.d_projected);
  for (Index first = Index{blockIdx.x} * kThreads; first < args.tokens * width / kPack;
       first += Index{gridDim.x} * kThreads) {
    const NormedPack<T, kDim> own(args, args.read, first + threadIdx.x);
    Values<> d = load<T>(args.d_out, own.token * width + own.column);
    Values<> d_z;
    float dot = 0;
    for (int i = 0; i < kPack; ++i) {
      const float open = logistic(own.z[i]);
      d_z[i] = d[i] * own.normed[i] * weight[i] * silu_slope(own.z[i], open);
      d[i] *= own.z[i] * open;
      if (own.is_there) d_weight[i] += d[i] * own.normed[i];
      d[i] *= weight[i];
      dot += d[i] * own.normed[i];
    }
    const float along = reduce_lanes(dot, 1, kLanes) / kDim;
    if (!own.is_there) continue;
    for (int i = 0; i < kPack; ++i) d[i] = own.inverse_rms * (d[i] - along * own.normed[i]);
    store<T>(args.d_read, own.token * width + own.column, d);
    writer.put(own.token, args.channels + own.column, d_z);
  }
  writer.finish();
  if (!args.d_norm_parts) return;
  for (int i = 0; i < kPack; ++i) d_weight[i] = reduce_lanes(d_weight[i], kLanes, kWarp);
  if (const int lane = threadIdx.x % kWarp; lane < kLanes)
    store<float>(args.d_norm_parts, thread_index() / kWarp * kDim + lane * kPack, d_weight);
}

}  // namespace

void launch(const DeltaNorm& args, Stream stream) {
  with_head(args, [&](auto value, auto dim) {
    start(delta_norm<decltype(value), decltype(dim)::value>,
          blocks_for(Index{args.tokens} * args.value_heads * args.value_dim / kPack), kThreads,
          stream, args);
  });
}

void launch(const DeltaNormBackward& args, Stream stream) {
  with_head(args, [&](auto value, auto dim) {
    start(delta_norm_backward<decltype(value), decltype(dim)::value>, args.blocks, kThreads, stream,
          args);
  });
}

}  // namespace hone::kernels
