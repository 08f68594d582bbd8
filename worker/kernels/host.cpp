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
    Lanes out = (load<T>(summed, row + column) - mean) * inverse_rms *
                (load<T>(args.weight, column) + args.offset);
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
    const Lanes weighted =
        load<T>(args.d_out, row + column) * (load<T>(args.weight, column) + args.offset);
    dot += weighted * (load<T>(args.sum, row + column) - mean);
    total += weighted;
  }
  const float along = sum_of(dot) * inverse_rms / args.width;
  const float shift = args.mean ? sum_of(total) / args.width : 0;
  for (int column = 0; column < args.width; column += kPack) {
    const Lanes d_out = load<T>(args.d_out, row + column);
    const Lanes normed = (load<T>(args.sum, row + column) - mean) * inverse_rms;
    Lanes d_x = inverse_rms *
                (d_out * (load<T>(args.weight, column) + args.offset) - shift - normed * along);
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

  void add(const void* base, Index offset) {
    for (int i = 0; i < packs_; ++i) values_[i] += load<T>(base, offset + i * kPack);
  }

  void weigh(const void* weight, float offset) {
    for (int i = 0; i < packs_; ++i) values_[i] *= load<T>(weight, i * kPack) + offset;
  }

  float mean_product(const Head& other) const {
    Lanes sum{};
    for (int i = 0; i < packs_; ++i) sum += values_[i] * other.values_[i];
    return sum_of(sum) / (packs_ * kPack);
  }

  // `direction` is 1, or -1 to turn back.
  void turn(const Rotation& args, Index token, float direction) {
    const int half = args.pairs / kPack;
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

enum Role { kQuery, kKey, kValue, kGate };

// Calls `visit` with each head's role, its column in the fused projection, and its offset in the
// split one.
template <class Visit>
void for_each_head(const Rotation& args, Index token, const Visit& visit) {
  const int per_query = args.has_gate ? 2 : 1;
  for (int head = 0; head < args.fused_heads; ++head) {
    const int kv_head = head - per_query * args.heads;
    const Role role = kv_head < 0               ? (head % per_query == 0 ? kQuery : kGate)
                      : kv_head < args.kv_heads ? kKey
                                                : kValue;
    const Index split_head = kv_head < 0 ? token * args.heads + head / per_query
                                         : token * args.kv_heads + kv_head % args.kv_heads;
    visit(role, head * args.head_dim, split_head * args.head_dim);
  }
}

Index fused_row(const Rotation& args, Index token) {
  return token * args.fused_heads * args.head_dim;
}

template <class T>
void rope_forward(const RopeForward args, Index token) {
  void* const outs[] = {args.q, args.k, args.v, args.gate};
  const void* const weights[] = {args.q_weight, args.k_weight, nullptr, nullptr};
  for_each_head(args, token, [&](Role role, int column, Index split) {
    const bool is_value_too = role == kKey && args.values_are_keys;
    Head<T> x(args, args.qkv, fused_row(args, token) + column);
    if (is_value_too && !args.norms_values) x.put(args.v, split);
    if (weights[role] || (role == kValue && args.norms_values)) x.normalise(args.epsilon);
    if (is_value_too && args.norms_values) x.put(args.v, split);
    if (weights[role]) x.weigh(weights[role], args.norm_offset);
    if (role <= kKey) x.turn(args, token, 1);
    x.put(outs[role], split);
  });
}

template <class T>
void rope_backward(const RopeBackward args, Index token, Index block) {
  const void* const gradients[] = {args.d_q, args.d_k, args.d_v, args.d_gate};
  const void* const weights[] = {args.q_weight, args.k_weight, nullptr, nullptr};
  for_each_head(args, token, [&](Role role, int column, Index split) {
    const bool is_value_too = role == kKey && args.values_are_keys;
    Head<T> d(args, gradients[role], split);
    if (role <= kKey) d.turn(args, token, -1);
    if (weights[role] || (role == kValue && args.norms_values)) {
      Head<T> normed(args, args.qkv, fused_row(args, token) + column);
      const float inverse_rms = normed.normalise(args.epsilon);
      if (weights[role]) {
        for (int i = 0; i < d.packs(); ++i)
          add_to(args.d_weight_parts, (2 * block + role) * args.head_dim + i * kPack,
                 d[i] * normed[i]);
        d.weigh(weights[role], args.norm_offset);
      }
      if (is_value_too && args.norms_values) d.add(args.d_v, split);
      const float along = d.mean_product(normed);
      for (int i = 0; i < d.packs(); ++i) d[i] = inverse_rms * (d[i] - normed[i] * along);
    }
    if (is_value_too && !args.norms_values) d.add(args.d_v, split);
    d.put(args.d_qkv.values, token * args.d_qkv.stride + column);
  });
}

Lanes sigmoid(Lanes x) { return 1 / (1 + exp_of(-x)); }

// A pack of the output, and its derivatives.
struct Gated {
  Lanes value;
  Lanes by_gate;
  Lanes by_up;
};

// up * gate * sigmoid(z), where z has the derivative `slope` with respect to the gate.
Gated swish(Lanes gate, Lanes up, Lanes z, Lanes slope) {
  const Lanes open = sigmoid(z);
  return {up * gate * open, up * open * (1 + gate * slope * (1 - open)), gate * open};
}

template <class T, Gate kForm>
Gated activate(const void* gate_up, int width, Index row, int column) {
  if constexpr (kForm == Gate::kClamped) {
    const Lanes first = load<T>(gate_up, 2 * (row * width + column));
    const Lanes second = load<T>(gate_up, 2 * (row * width + column) + kPack);
    const Lanes gate = __builtin_shufflevector(first, second, 0, 2, 4, 6, 8, 10, 12, 14);
    const Lanes up = __builtin_shufflevector(first, second, 1, 3, 5, 7, 9, 11, 13, 15);
    const Lanes cut_gate = gate > kClampedLimit ? Lanes{} + kClampedLimit : gate;
    const Lanes cut_up = clamp_to(up, kClampedLimit);
    const Gated cut =
        swish(cut_gate, cut_up + 1, kClampedSlope * cut_gate, Lanes{} + kClampedSlope);
    return {cut.value, gate == cut_gate ? cut.by_gate : Lanes{},
            up == cut_up ? cut.by_up : Lanes{}};
  } else {
    const Lanes gate = load<T>(gate_up, 2 * row * width + column);
    const Lanes up = load<T>(gate_up, 2 * row * width + width + column);
    if (kForm == Gate::kSilu) return swish(gate, up, gate, Lanes{} + 1);
    const Lanes cubic = kGeluCubic * gate * gate;
    return swish(gate, up, gate * (kGeluLinear + cubic), kGeluLinear + 3 * cubic);
  }
}

template <class T, Gate kForm>
void swiglu_forward(const SwigluForward args, Index row) {
  for (int column = 0; column < args.width; column += kPack) {
    store<T>(args.out.values, row * args.out.stride + column,
             activate<T, kForm>(args.gate_up, args.width, row, column).value);
  }
}

template <class T, Gate kForm>
void swiglu_backward(const SwigluBackward args, Index row) {
  const auto put = [&](int column, Lanes values) {
    store<T>(args.d_gate_up.values, row * args.d_gate_up.stride + column, values);
  };
  for (int column = 0; column < args.width; column += kPack) {
    const Gated gated = activate<T, kForm>(args.gate_up, args.width, row, column);
    const Lanes d_out = load<T>(args.d_out, row * args.width + column);
    const Lanes d_gate = d_out * gated.by_gate;
    const Lanes d_up = d_out * gated.by_up;
    if constexpr (kForm == Gate::kClamped) {
      put(2 * column, __builtin_shufflevector(d_gate, d_up, 0, 8, 1, 9, 2, 10, 3, 11));
      put(2 * column + kPack, __builtin_shufflevector(d_gate, d_up, 4, 12, 5, 13, 6, 14, 7, 15));
    } else {
      put(column, d_gate);
      put(column + args.width, d_up);
    }
  }
}

template <class T>
void sigmoid_gate_forward(const SigmoidGateForward args, Index row) {
  for (int column = 0; column < args.width; column += kPack) {
    const Lanes open = sigmoid(load<T>(args.gate, row * args.gate_stride + column));
    store<T>(args.out.values, row * args.out.stride + column,
             load<T>(args.x, row * args.x_stride + column) * open);
  }
}

template <class T>
void sigmoid_gate_backward(const SigmoidGateBackward args, Index row) {
  for (int column = 0; column < args.width; column += kPack) {
    const Index at = row * args.width + column;
    const Lanes open = sigmoid(load<T>(args.gate, row * args.gate_stride + column));
    const Lanes d_x = load<T>(args.d_out, at) * open;
    store<T>(args.d_x, at, d_x);
    store<T>(args.d_gate, at, d_x * load<T>(args.x, row * args.x_stride + column) * (1 - open));
  }
}

// Calls `visit` with the first column of each pack of a row, and how many of its lanes are in it.
template <class Visit>
void for_each_pack(int width, const Visit& visit) {
  int column = 0;
  for (; column + kPack <= width; column += kPack) visit(column, kPack);
  if (column < width) visit(column, width - column);
}

struct CappedLogits {
  Lanes value;
  Lanes slope;  // With respect to the raw logits.
};

template <bool kCaps>
CappedLogits cap(const CrossEntropy& args, Lanes raw) {
  if (!kCaps) return {raw, Lanes{} + 1};
  const Lanes squashed = tanh_of(raw * (1 / args.soft_cap));
  return {args.soft_cap * squashed, 1 - squashed * squashed};
}

template <class T, bool kCaps>
void cross_entropy(const CrossEntropy args, Index number) {
  const Index row = number * args.stride;
  const int label = args.labels[number];
  const Lanes lowest = Lanes{} - __builtin_inff();
  // Lanes past the end of the row are 0.
  const auto logits_at = [&](int column, int count) {
    return cap<kCaps>(args, load<T>(args.logits, row + column, count));
  };

  // The cap keeps the logits' order, so this pass does without it.
  Lanes peaks = lowest;
  for_each_pack(args.vocabulary, [&](int column, int count) {
    const Lanes raw = kLaneNumbers < count ? load<T>(args.logits, row + column, count) : lowest;
    peaks = raw > peaks ? raw : peaks;
  });
  const float peak = cap<kCaps>(args, Lanes{} + largest_of(peaks)).value[0];

  // A lane sums thousands of terms, so it is emptied into fp64 now and then.
  constexpr int kRun = 64 * kPack;
  double mass = 0;
  double total = 0;
  double moment = 0;
  for (int first = 0; first < args.vocabulary; first += kRun) {
    Lanes masses{};
    Lanes totals{};
    Lanes moments{};
    const int rest = args.vocabulary - first;
    for_each_pack(rest < kRun ? rest : kRun, [&](int column, int count) {
      const Lanes logits = logits_at(first + column, count).value;
      const Lanes terms = exp_of((kLaneNumbers < count ? logits : lowest) - peak);
      masses += terms;
      moments += terms * (logits - peak);
      totals += logits;
    });
    mass += sum_of(masses);
    total += sum_of(totals);
    moment += sum_of(moments);
  }

  const float on_label = 1 - args.smoothing;
  const float on_each = args.smoothing / args.vocabulary;
  const double labelled = logits_at(label, 1).value[0];
  const double smoothed =
      args.smoothing > 0 ? args.smoothing * (peak - total / args.vocabulary) : 0;
  args.losses[number] = on_label * (peak - labelled) + smoothed + __builtin_log(mass);
  if (args.figures) {
    float* const figures = args.figures + number * kLabelFigures;
    figures[0] = __builtin_log(mass) - moment / mass;
    figures[1] = total / args.vocabulary;
    figures[2] = labelled >= peak ? 1 : 0;
  }
  if (!args.scale) return;

  const float scale = *args.scale * (args.row_scales ? args.row_scales[number] : 1);
  const auto inverse_mass = static_cast<float>(1 / mass);
  for_each_pack(args.vocabulary, [&](int column, int count) {
    const Lanes target = on_each + (kLaneNumbers + column == label ? Lanes{} + on_label : Lanes{});
    const CappedLogits logits = logits_at(column, count);
    const Lanes probability = exp_of(logits.value - peak) * inverse_mass;
    store<T>(args.logits, row + column, (probability - target) * logits.slope * scale, count);
  });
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
  with_gate(args.form, [&]<class Form>(Form) {
    for_each_item(args.element, items,
                  [&]<class T>(T, Index row) { swiglu_forward<T, Form::value>(args, row); });
  });
}

void run(const SwigluBackward& args, Items items) {
  with_gate(args.form, [&]<class Form>(Form) {
    for_each_item(args.element, items,
                  [&]<class T>(T, Index row) { swiglu_backward<T, Form::value>(args, row); });
  });
}

void run(const SigmoidGateForward& args, Items items) {
  for_each_item(args.element, items,
                [&]<class T>(T, Index row) { sigmoid_gate_forward<T>(args, row); });
}

void run(const SigmoidGateBackward& args, Items items) {
  for_each_item(args.element, items,
                [&]<class T>(T, Index row) { sigmoid_gate_backward<T>(args, row); });
}

void run(const CrossEntropy& args, Items items) {
  for_each_item(args.element, items, [&]<class T>(T, Index row) {
    args.soft_cap > 0 ? cross_entropy<T, true>(args, row) : cross_entropy<T, false>(args, row);
  });
}

void run(const Dropout& args, Items items) {
  for_each_item(args.element, items, [&]<class T>(T, Index row) { dropout<T>(args, row); });
}

}  // namespace hone::kernels::host
