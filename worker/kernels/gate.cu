// An activation and the gate's product in one pass over the fused gate-and-up product. The backward
// pass recomputes the activation instead of keeping it, and writes both gradients at once. The gate
// on a layer's output works in the same way.
#include "worker/kernels/device.cuh"

namespace hone::kernels {
namespace {

__device__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// The pack of the output that this thread takes.
struct OutputPack {
  Index offset;
  Index row;
  int column;

  __device__ explicit OutputPack(int width)
      : offset(thread_index() * kPack),
        row(offset / width),
        column(static_cast<int>(offset - row * width)) {}
};

// One value of the output, and its derivatives.
struct Gated {
  float value;
  float by_gate;
  float by_up;
};

// up * gate * sigmoid(z), where z has the derivative `slope` with respect to the gate.
__device__ Gated swish(float gate, float up, float z, float slope) {
  const float open = sigmoid(z);
  return {up * (gate * open), up * open * (1 + gate * slope * (1 - open)), gate * open};
}

template <Gate kForm>
__device__ Gated activate(float gate, float up) {
  if constexpr (kForm == Gate::kSilu) {
    return swish(gate, up, gate, 1);
  } else if constexpr (kForm == Gate::kGeluTanh) {
    const float cubic = kGeluCubic * gate * gate;
    return swish(gate, up, gate * (kGeluLinear + cubic), kGeluLinear + 3 * cubic);
  } else {
    // fminf would hide a NaN, and with it an overflow.
    const bool cuts_gate = gate > kClampedLimit;
    const bool cuts_up = fabsf(up) > kClampedLimit;
    if (cuts_gate) gate = kClampedLimit;
    if (cuts_up) up = copysignf(kClampedLimit, up);
    const Gated cut = swish(gate, up + 1, kClampedSlope * gate, kClampedSlope);
    return {cut.value, cuts_gate ? 0 : cut.by_gate, cuts_up ? 0 : cut.by_up};
  }
}

// The two packs of the fused product that make one of the output.
template <Gate kForm>
struct GateUp {
  static constexpr bool kAlternate = kForm == Gate::kClamped;
  Values<> packs[2];

  __device__ static int column(int width, int output_column, int pack) {
    return kAlternate ? 2 * output_column + pack * kPack : output_column + pack * width;
  }
  __device__ float& gate(int i) { return at(kAlternate ? 2 * i : i); }
  __device__ float& up(int i) { return at(kAlternate ? 2 * i + 1 : kPack + i); }
  __device__ float& at(int i) { return packs[i / kPack][i % kPack]; }
};

template <class T, Gate kForm>
__device__ GateUp<kForm> load_gate_up(const void* base, int width, const OutputPack& at) {
  GateUp<kForm> both;
  for (int pack = 0; pack < 2; ++pack)
    both.packs[pack] = load<T>(base, 2 * at.row * width + both.column(width, at.column, pack));
  return both;
}

template <class T, Gate kForm>
__global__ void __launch_bounds__(kThreads) swiglu_forward(SwigluForward args) {
  const OutputPack at(args.width);
  RowWriter<T> writer(args.out);
  if (at.row < args.rows) {
    GateUp<kForm> both = load_gate_up<T, kForm>(args.gate_up, args.width, at);
    Values<> out;
    for (int i = 0; i < kPack; ++i) out[i] = activate<kForm>(both.gate(i), both.up(i)).value;
    writer.put(at.row, at.column, out);
  }
  writer.finish();
}

template <class T, Gate kForm>
__global__ void __launch_bounds__(kThreads) swiglu_backward(SwigluBackward args) {
  const OutputPack at(args.width);
  RowWriter<T> writer(args.d_gate_up);
  if (at.row < args.rows) {
    GateUp<kForm> both = load_gate_up<T, kForm>(args.gate_up, args.width, at);
    const Values<> d_out = load<T>(args.d_out, at.offset);
    GateUp<kForm> d;
    for (int i = 0; i < kPack; ++i) {
      const Gated gated = activate<kForm>(both.gate(i), both.up(i));
      d.gate(i) = d_out[i] * gated.by_gate;
      d.up(i) = d_out[i] * gated.by_up;
    }
    for (int pack = 0; pack < 2; ++pack)
      writer.put(at.row, d.column(args.width, at.column, pack), d.packs[pack]);
  }
  writer.finish();
}

template <class T>
__global__ void __launch_bounds__(kThreads) sigmoid_gate_forward(SigmoidGateForward args) {
  const OutputPack at(args.width);
  RowWriter<T> writer(args.out);
  if (at.row < args.rows) {
    const Values<> gate = load<T>(args.gate, at.row * args.gate_stride + at.column);
    Values<> out = load<T>(args.x, at.row * args.x_stride + at.column);
    for (int i = 0; i < kPack; ++i) out[i] *= sigmoid(gate[i]);
    writer.put(at.row, at.column, out);
  }
  writer.finish();
}

template <class T>
__global__ void __launch_bounds__(kThreads) sigmoid_gate_backward(SigmoidGateBackward args) {
  const OutputPack at(args.width);
  if (at.row >= args.rows) return;
  const Values<> gate = load<T>(args.gate, at.row * args.gate_stride + at.column);
  const Values<> x = load<T>(args.x, at.row * args.x_stride + at.column);
  Values<> d_x = load<T>(args.d_out, at.offset);
  Values<> d_gate;
  for (int i = 0; i < kPack; ++i) {
    const float open = sigmoid(gate[i]);
    d_x[i] *= open;
    d_gate[i] = d_x[i] * x[i] * (1 - open);
  }
  store<T>(args.d_x, at.offset, d_x);
  store<T>(args.d_gate, at.offset, d_gate);
}

template <class Args>
void start_by_packs(void (*kernel)(Args), const Args& args, Stream stream) {
  start(kernel, blocks_for(args.rows * args.width / kPack), kThreads, stream, args);
}

}  // namespace

void launch(const SwigluForward& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    using T = decltype(value);
    with_gate(args.form, [&](auto form) {
      start_by_packs(swiglu_forward<T, decltype(form)::value>, args, stream);
    });
  });
}

void launch(const SwigluBackward& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    using T = decltype(value);
    with_gate(args.form, [&](auto form) {
      start_by_packs(swiglu_backward<T, decltype(form)::value>, args, stream);
    });
  });
}

void launch(const SigmoidGateForward& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    start_by_packs(sigmoid_gate_forward<decltype(value)>, args, stream);
  });
}

void launch(const SigmoidGateBackward& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    start_by_packs(sigmoid_gate_backward<decltype(value)>, args, stream);
  });
}

}  // namespace hone::kernels
