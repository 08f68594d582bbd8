// Each fuses what its namesake for the GPU does. A row stays in the cache between its passes, where
// ATen's twins write and read back a whole matrix for each small step.
#include "worker/kernels/host.h"

#include "worker/kernels/lanes.h"

namespace hone::kernels::host {
namespace {

// The rows that one block of a backward kernel takes.
Items rows_of(Index block, Index blocks, Index rows) {
  return {block * rows / blocks, (block + 1) * rows / blocks};
}

void add_to(float* sums, Index offset, Lanes term) {
  if (sums) store<float>(sums, offset, load<float>(sums, offset) + term);
}

void clear(float* sums, Index offset, Index count) {
  if (sums) std::memset(sums + offset, 0, count * sizeof(float));
}

template <class T>
void norm_forward(const NormForward args, Index number) {
  const Index row = number * args.width;
  const void* summed = args.residual ? args.sum : args.x;
  Lanes total{};
  for (Index at = row; at < row + args.width; at += kPack) {
    if (args.residual) store<T>(args.sum, at, load<T>(args.x, at) + load<T>(args.residual, at));
    total += load<T>(summed, at);
  }
  const float mean = args.mean ? args.mean[number] = sum_of(total) / args.width : 0;
  Lanes squares{};
  for (Index at = row; at < row + args.width; at += kPack) {
    const Lanes centred = load<T>(summed, at) - mean;
    squares += centred * centred;
  }
  const float variance = sum_of(squares) / args.width;
  // As in the GPU's kernel.
  const float overflow = args.mean ? 0 * variance : 0;
  const float inverse_rms = 1 / __builtin_sqrtf(variance + args.epsilon) + overflow;
  args.inverse_rms[number] = inverse_rms;
  for (int column = 0; column < args.width; column += kPack) {
    Lanes out = (load<T>(summed, row + column) - mean) * inverse_rms * load<T>(args.weight, column);
    if (args.bias) out += load<T>(args.bias, column);
    store<T>(args.out.values, number * args.out.stride + column, out);
  }
}

template <class T>
void norm_backward(const NormBackward args, Index number, Index part) {
  const Index row = number * args.width;
  const float inverse_rms = args.inverse_rms[number];
  const float mean = args.mean ? args.mean[number] : 0;
  Lanes dot{};
  Lanes total{};
  for (int column = 0; column < args.width; column += kPack) {
    const Lanes weighted = load<T>(args.d_out, row + column) * load<T>(args.weight, column);
    dot += weighted * (load<T>(args.sum, row + column) - mean);
    total += weighted;
  }
  const float along = sum_of(dot) * inverse_rms / args.width;
  const float shift = args.mean ? sum_of(total) / args.width : 0;
  for (int column = 0; column < args.width; column += kPack) {
    const Lanes d_out = load<T>(args.d_out, row + column);
    const Lanes normed = (load<T>(args.sum, row + column) - mean) * inverse_rms;
    Lanes d_x = inverse_rms * (d_out * load<T>(args.weight, column) - shift - normed * along);
    if (args.d_sum) d_x += load<T>(args.d_sum, number * args.d_sum_stride + column);
    store<T>(args.d_x.values, number * args.d_x.stride + column, d_x);
    add_to(args.d_weight_parts, part + column, d_out * normed);
    add_to(args.d_bias_parts, part + column, d_out);
  }
}

// One head of one token, in fp32.
template <class T>
class Head {
 public:
  Head(const Rotation& args, const void* base, Index offset) : packs_(args.head_dim / kPack) {
    for (int i = 0; i < packs_; ++i) values_[i] = load<T>(base, offset + i * kPack);
  }

  Lanes& operator[](int pack) { return values_[pack]; }
  int packs() const { return packs_; }

  void put(void* base, Index offset) const {
    for (int i = 0; i < packs_; ++i) store<T>(base, offset + i * kPack, values_[i]);
  }

  // Divides by the root mean square, and returns its inverse.
  float normalise(float epsilon) {
    const float inverse_rms = 1 / __builtin_sqrtf(mean_product(*this) + epsilon);
    for (int i = 0; i < packs_; ++i) values_[i] *= inverse_rms;
    return inverse_rms;
  }

  void weigh(const void* weight) {
    for (int i = 0; i < packs_; ++i) values_[i] *= load<T>(weight, i * kPack);
  }

  float mean_product(const Head& other) const {
    Lanes sum{};
    for (int i = 0; i < packs_; ++i) sum += values_[i] * other.values_[i];
    return sum_of(sum) / (packs_ * kPack);
  }

  // `direction` is 1, or -1 to turn back.
  void turn(const Rotation& args, Index token, float direction) {
    const int half = packs_ / 2;
    for (int i = 0; i < half; ++i) {
      const Lanes cos = load<float>(args.cos, (token * half + i) * kPack);
      const Lanes sin = load<float>(args.sin, (token * half + i) * kPack) * direction;
      const Lanes first = values_[i];
      values_[i] = first * cos - values_[half + i] * sin;
      values_[half + i] = values_[half + i] * cos + first * sin;
    }
  }

 private:
  int packs_;
  Lanes values_[kLargestHead / kPack];
};

// Calls `visit` with each head's role (0 to 2 for q, k and v), its column in the fused projection,
// and its offset in the split one.
template <class Visit>
void for_each_head(const Rotation& args, Index token, const Visit& visit) {
  for (int role = 0, column = 0; role < 3; ++role) {
    const int heads = role == 0 ? args.heads : args.kv_heads;
    for (int head = 0; head < heads; ++head, column += args.head_dim)
      visit(role, column, (token * heads + head) * args.head_dim);
  }
}

Index fused_row(const Rotation& args, Index token) {
  return token * (args.heads + 2 * args.kv_heads) * args.head_dim;
}

template <class T>
void rope_forward(const RopeForward args, Index token) {
  void* const outs[] = {args.q, args.k, args.v};
  const void* const weights[] = {args.q_weight, args.k_weight, nullptr};
  for_each_head(args, token, [&](int role, int column, Index split) {
    Head<T> x(args, args.qkv, fused_row(args, token) + column);
    if (weights[role]) {
      x.normalise(args.epsilon);
      x.weigh(weights[role]);
    }
    if (role < 2) x.turn(args, token, 1);
    x.put(outs[role], split);
  });
}

template <class T>
void rope_backward(const RopeBackward args, Index token, Index block) {
  const void* const gradients[] = {args.d_q, args.d_k, args.d_v};
  const void* const weights[] = {args.q_weight, args.k_weight, nullptr};
  for_each_head(args, token, [&](int role, int column, Index split) {
    Head<T> d(args, gradients[role], split);
    if (role < 2) d.turn(args, token, -1);
    if (weights[role]) {
      Head<T> normed(args, args.qkv, fused_row(args, token) + column);
      const float inverse_rms = normed.normalise(args.epsilon);
      for (int i = 0; i < d.packs(); ++i)
        add_to(args.d_weight_parts, (2 * block + role) * args.head_dim + i * kPack,
               d[i] * normed[i]);
      d.weigh(weights[role]);
      const float along = d.mean_product(normed);
      for (int i = 0; i < d.packs(); ++i) d[i] = inverse_rms * (d[i] - normed[i] * along);
    }
    d.put(args.d_qkv.values, token * args.d_qkv.stride + column);
  });
}

Lanes sigmoid(Lanes x) { return 1 / (1 + exp_of(-x)); }

template <class T>
void swiglu_forward(const SwigluForward args, Index row) {
  for (int column = 0; column < args.width; column += kPack) {
    const Index at = 2 * row * args.width + column;
    const Lanes gate = load<T>(args.gate_up, at);
    store<T>(args.out.values, row * args.out.stride + column,
             load<T>(args.gate_up, at + args.width) * gate * sigmoid(gate));
  }
}

template <class T>
void swiglu_backward(const SwigluBackward args, Index row) {
  for (int column = 0; column < args.width; column += kPack) {
    const Index at = 2 * row * args.width + column;
    const Index to = row * args.d_gate_up.stride + column;
    const Lanes gate = load<T>(args.gate_up, at);
    const Lanes open = sigmoid(gate);
    const Lanes d_open = load<T>(args.d_out, row * args.width + column) * open;
    store<T>(args.d_gate_up.values, to,
             d_open * load<T>(args.gate_up, at + args.width) * (1 + gate * (1 - open)));
    store<T>(args.d_gate_up.values, to + args.width, d_open * gate);
  }
}

// Calls `visit` with the first column of each pack of a row, and how many of its lanes are in it.
template <class Visit>
void for_each_pack(int width, const Visit& visit) {
  int column = 0;
  for (; column + kPack <= width; column += kPack) visit(column, kPack);
  if (column < width) visit(column, width - column);
}

template <class T>
void cross_entropy(const CrossEntropy args, Index number) {
  const Index row = number * args.stride;
  const int label = args.labels[number];
  const Lanes lowest = Lanes{} - __builtin_inff();
  const auto logits_at = [&](int column, int count) {
    return kLaneNumbers < count ? load<T>(args.logits, row + column, count) : lowest;
  };

  Lanes peaks = lowest;
  for_each_pack(args.vocabulary, [&](int column, int count) {
    const Lanes logits = logits_at(column, count);
    peaks = logits > peaks ? logits : peaks;
  });
  const float peak = largest_of(peaks);

  // A lane sums thousands of terms, so it is emptied into fp64 now and then.
  constexpr int kRun = 64 * kPack;
  double mass = 0;
  double total = 0;
  for (int first = 0; first < args.vocabulary; first += kRun) {
    Lanes masses{};
    Lanes totals{};
    const int rest = args.vocabulary - first;
    for_each_pack(rest < kRun ? rest : kRun, [&](int column, int count) {
      masses += exp_of(logits_at(first + column, count) - peak);
      totals += load<T>(args.logits, row + first + column, count);
    });
    mass += sum_of(masses);
    total += sum_of(totals);
  }

  const float on_label = 1 - args.smoothing;
  const float on_each = args.smoothing / args.vocabulary;
  const double labelled = load<T>(args.logits, row + label, 1)[0];
  const double smoothed =
      args.smoothing > 0 ? args.smoothing * (peak - total / args.vocabulary) : 0;
  args.losses[number] = on_label * (peak - labelled) + smoothed + __builtin_log(mass);
  if (!args.scale) return;

  const float scale = *args.scale;
  const auto inverse_mass = static_cast<float>(1 / mass);
  for_each_pack(args.vocabulary, [&](int column, int count) {
    const Lanes target = on_each + (kLaneNumbers + column == label ? Lanes{} + on_label : Lanes{});
    const Lanes probability = exp_of(logits_at(column, count) - peak) * inverse_mass;
    store<T>(args.logits, row + column, (probability - target) * scale, count);
  });
}

Bits scramble(Bits bits) {
  bits = (bits ^ (bits >> 16)) * kScrambleFirst;
  return (bits ^ (bits >> 15)) * kScrambleSecond;
}

template <class T>
void dropout(const Dropout args, Index row) {
  const auto key = static_cast<std::uint32_t>(args.row_keys[row]);
  for (int column = 0; column < args.width; column += kPack) {
    const Index at = row * args.width + column;
    const Bits places = __builtin_bit_cast(Bits, kLaneNumbers + column) + args.site;
    const auto draws = __builtin_bit_cast(Integers, scramble(key ^ scramble(places)));
    const Lanes kept =
        load<T>(args.x, at) * (draws >= args.threshold ? Lanes{} + args.gain : Lanes{});
    store<T>(args.out, at, args.adds ? kept + load<T>(args.out, at) : kept);
  }
}

}  // namespace

void run(const NormForward& args, Items items) {
  for_each_item(args.element, items, [&]<class T>(T, Index row) { norm_forward<T>(args, row); });
}

void run(const NormBackward& args, Items items) {
  for_each_item(args.element, items, [&]<class T>(T, Index block) {
    clear(args.d_weight_parts, block * args.width, args.width);
    clear(args.d_bias_parts, block * args.width, args.width);
    for (auto [row, end] = rows_of(block, args.blocks, args.rows); row < end; ++row)
      norm_backward<T>(args, row, block * args.width);
  });
}

void run(const RopeForward& args, Items items) {
  for_each_item(args.element, items,
                [&]<class T>(T, Index token) { rope_forward<T>(args, token); });
}

void run(const RopeBackward& args, Items items) {
  for_each_item(args.element, items, [&]<class T>(T, Index block) {
    clear(args.d_weight_parts, block * 2 * args.head_dim, 2 * args.head_dim);
    for (auto [token, end] = rows_of(block, args.blocks, args.tokens); token < end; ++token)
      rope_backward<T>(args, token, block);
  });
}

void run(const SwigluForward& args, Items items) {
  for_each_item(args.element, items, [&]<class T>(T, Index row) { swiglu_forward<T>(args, row); });
}

void run(const SwigluBackward& args, Items items) {
  for_each_item(args.element, items, [&]<class T>(T, Index row) { swiglu_backward<T>(args, row); });
}

void run(const CrossEntropy& args, Items items) {
  for_each_item(args.element, items, [&]<class T>(T, Index row) { cross_entropy<T>(args, row); });
}

void run(const Dropout& args, Items items) {
  for_each_item(args.element, items, [&]<class T>(T, Index row) { dropout<T>(args, row); });
}

}  // namespace hone::kernels::host
