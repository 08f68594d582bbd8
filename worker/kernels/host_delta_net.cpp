// A thread takes one key head of one sequence all the way from `projected` to the result, so what
// lies between stays in its cache. delta_net.h has the mathematics.
#include "worker/kernels/host_delta_net.h"

#include "worker/kernels/host_matrices.h"

namespace hone::kernels::host {
namespace {

// The products within a chunk grow with it, and those with the memory do not.
constexpr int kChunk = 32;
constexpr int kRowsAhead = 8;
// A smaller decay counts as 0, so that no product meets subnormal numbers, which are slow.
constexpr float kLeastDecay = 0x1p-40F;

[[gnu::flatten]] float scalar_at(Element element, const void* base, Index offset) {
  float value = 0;
  with_type(element, [&]<class T>(T) { value = load<T>(base, offset, 1)[0]; });
  return value;
}

[[gnu::flatten]] void widen_row(Element element, float* to, const void* base, Index offset,
                                int width) {
  with_type(element, [&]<class T>(T) {
    for (int at = 0; at < width; at += kPack) store<float>(to, at, load<T>(base, offset + at));
  });
}

[[gnu::flatten]] void narrow_row(Element element, void* base, Index offset, const float* from,
                                 int width) {
  with_type(element, [&]<class T>(T) {
    for (int at = 0; at < width; at += kPack) store<T>(base, offset + at, load<float>(from, at));
  });
}

// A head's rows lie too far apart for the processor to fetch them ahead by itself.
void prefetch_row(Element element, const void* base, Index offset, int width) {
  constexpr int kCacheLine = 64;
  const int size = element == Element::kFloat ? 4 : 2;
  for (int byte = 0; byte < width * size + kCacheLine - size; byte += kCacheLine)
    __builtin_prefetch(static_cast<const char*>(base) + offset * size + byte, 0, /*locality=*/2);
}

Lanes logistic(Lanes x) { return 1 / (1 + exp_of(-x)); }
float logistic(float x) { return 1 / (1 + __builtin_expf(-x)); }

float dot_of(const float* a, const float* b, int width) {
  Lanes sum{};
  for (int at = 0; at < width; at += kPack) sum += load<float>(a, at) * load<float>(b, at);
  return sum_of(sum);
}

void set_scaled(float* to, const float* from, float factor, int width) {
  for (int at = 0; at < width; at += kPack) store<float>(to, at, factor * load<float>(from, at));
}

void add_scaled(float* to, const float* from, float factor, int width) {
  for (int at = 0; at < width; at += kPack)
    store<float>(to, at, load<float>(to, at) + factor * load<float>(from, at));
}

void clear_rows(View matrix, Index rows) {
  std::memset(matrix.first, 0, rows * matrix.row_step * sizeof(float));
}

// `multiply` for a square `a` that is zero above its diagonal, or below it.
template <bool kAdds>
void multiply_lower(View c, View a, View b, Index size, Index columns) {
  for (Index row = 0; row < size; row += kTileRows) {
    multiply<kAdds>(c.from(row, 0), a.from(row, 0), b,
                    {kTileRows, columns, least(row + kTileRows, size)});
  }
}

template <bool kAdds>
void multiply_upper(View c, View a, View b, Index size, Index columns) {
  for (Index row = 0; row < size; row += kTileRows) {
    multiply<kAdds>(c.from(row, 0), a.from(row, row), b.from(row, 0),
                    {kTileRows, columns, size - row});
  }
}

class Floats {
 public:
  explicit Floats(Index count) : first_(new float[count]) {}
  Floats(const Floats&) = delete;
  Floats& operator=(const Floats&) = delete;
  ~Floats() { delete[] first_; }

  operator float*() const { return first_; }

 private:
  float* first_;
};

Index longest_sequence(const DeltaLayer& layer) {
  Index longest = 0;
  for (int i = 0; i < layer.sequences; ++i)
    longest = most(longest, layer.bounds[i + 1] - layer.bounds[i]);
  return longest;
}

struct Stretch {
  Index sequence;
  Index first;
  Index length;
};

// One head's channels of one sequence, and their convolution.
class Channels {
 public:
  Channels(const DeltaLayer& layer, Index longest, int width)
      : layer_(layer),
        width_(width),
        inputs_(longest + reach_, width),
        taps_(layer.taps, width),
        values_(longest, width) {}

  View values() const { return values_; }

  void read(Stretch tokens, Index channel, const DeltaStates& states) {
    tokens_ = tokens;
    channel_ = channel;
    widen_row(layer_.element, row_, layer_.convolution, channel * layer_.taps,
              width_ * layer_.taps);
    for (int at = 0; at < width_; ++at) {
      for (int tap = 0; tap <= reach_; ++tap) *taps_.at(tap, at) = row_[at * layer_.taps + tap];
    }
    const auto in_state = [&](Index row) {
      return (tokens.sequence * reach_ + row) * layer_.channels + channel;
    };
    for (Index row = 0; states.inputs_before && row < reach_; ++row)
      read_row(row, states.inputs_before, in_state(row));
    for (Index token = 0; token < tokens.length; ++token) {
      const Index start = (tokens.first + token) * layer_.stride + channel;
      prefetch_row(layer_.element, layer_.projected, start + kRowsAhead * layer_.stride, width_);
      read_row(reach_ + token, layer_.projected, start);
    }
    for (Index row = 0; states.inputs_after && row < reach_; ++row) {
      narrow_row(layer_.element, states.inputs_after, in_state(row),
                 inputs_.at(tokens.length + row, 0), width_);
    }
  }

  void convolve() const {
    for (Index token = 0; token < tokens_.length; ++token) {
      for (int at = 0; at < width_; at += kPack) {
        const Lanes sum = sum_at(token, at);
        store<float>(values_.at(token, 0), at, sum * logistic(sum));
      }
    }
  }

  // `d` has `taps` rows to spare, and is overwritten.
  void backward(View d, const DeltaNetBackward& args) const {
    clear_rows(d.from(tokens_.length, 0), reach_);
    const Rows& d_inputs = args.d_projected;
    for (Index token = tokens_.length - 1; token >= 0; --token) {
      const Index start = (tokens_.first + token) * d_inputs.stride + channel_;
      prefetch_row(layer_.element, d_inputs.values, start - kRowsAhead * d_inputs.stride, width_);
      for (int at = 0; at < width_; at += kPack) {
        const Lanes sum = sum_at(token, at);
        const Lanes open = logistic(sum);
        store<float>(d.at(token, 0), at,
                     load<float>(d.at(token, 0), at) * open * (1 + sum * (1 - open)));
        Lanes d_input{};
        for (int tap = 0; tap <= reach_; ++tap) {
          d_input +=
              load<float>(d.at(token + reach_ - tap, 0), at) * load<float>(taps_.at(tap, 0), at);
        }
        store<float>(row_, at, d_input);
      }
      narrow_row(layer_.element, d_inputs.values, start, row_, width_);
    }
    if (args.d_convolution_parts) write_part(d, args.d_convolution_parts);
  }

 private:
  void read_row(Index row, const void* from, Index start) const {
    widen_row(layer_.element, inputs_.at(row, 0), from, start, width_);
  }

  Lanes sum_at(Index token, int at) const {
    Lanes sum{};
    for (int tap = 0; tap <= reach_; ++tap)
      sum += load<float>(inputs_.at(token + tap, 0), at) * load<float>(taps_.at(tap, 0), at);
    return sum;
  }

  void write_part(View d, float* parts) const {
    float* part = parts + (tokens_.sequence * layer_.channels + channel_) * layer_.taps;
    for (int at = 0; at < width_; at += kPack) {
      for (int tap = 0; tap <= reach_; ++tap) {
        Lanes sum{};
        for (Index token = 0; token < tokens_.length; ++token)
          sum += load<float>(d.at(token, 0), at) * load<float>(inputs_.at(token + tap, 0), at);
        for (int lane = 0; lane < kPack; ++lane) part[(at + lane) * layer_.taps + tap] = sum[lane];
      }
    }
  }

  const DeltaLayer& layer_;
  int reach_ = layer_.taps - 1;
  int width_;
  // The first `reach_` rows are what came before the sequence.
  Matrix inputs_;
  Matrix taps_;
  Matrix values_;
  Floats row_{width_ * layer_.taps};
  Stretch tokens_{};
  Index channel_ = 0;
};

// What the two directions share. Its matrices serve all of a thread's items, so rows past a
// sequence's end hold anything: they may be rows or columns of a product, but never its depth.
class DeltaRule {
 protected:
  explicit DeltaRule(const DeltaLayer& layer) : layer_(layer) {
    widen_row(layer.element, norm_, layer.norm, 0, value_dim_);
  }

  // Goes to an item, and returns the first of its value heads.
  Index read_keys(Index item, const DeltaStates& states) {
    // A thread's range of items then has sequences of all lengths.
    const Index head = item / layer_.sequences;
    const Index sequence = item % layer_.sequences;
    tokens_ = {sequence, layer_.bounds[sequence],
               layer_.bounds[sequence + 1] - layer_.bounds[sequence]};
    q_.read(tokens_, head * key_dim_, states);
    k_.read(tokens_, (layer_.key_heads + head) * key_dim_, states);
    q_.convolve();
    k_.convolve();
    set_lengths(q_.values(), query_length_, q_factors_);
    set_lengths(k_.values(), 1, k_factors_);
    for (Index start = 0; start < tokens_.length; start += kChunk) {
      go_to(start);
      transpose(transposed_, k(), count_, key_dim_);
      multiply<false>(qk_.from(start, 0), q(), transposed_, {count_, count_, key_dim_});
      multiply<false>(kk_.from(start, 0), k(), transposed_, {count_, count_, key_dim_});
    }
    return head * group_;
  }

  void read_values(Index head, const DeltaStates& states) {
    head_ = head;
    v_.read(tokens_, 2 * layer_.key_heads * key_dim_ + head * value_dim_, states);
    rate_ = __builtin_expf(scalar_at(layer_.element, layer_.a_log, head));
    const float bias = scalar_at(layer_.element, layer_.dt_bias, head);
    for (Index token = 0; token < tokens_.length; ++token) {
      const Index row = (tokens_.first + token) * layer_.stride + head;
      prefetch_row(layer_.element, layer_.projected,
                   row + layer_.b_column + kRowsAhead * layer_.stride, layer_.value_heads + 1);
      const float a = scalar_at(layer_.element, layer_.projected, row + layer_.a_column) + bias;
      biased_a_[token] = a;
      log_decays_[token] = -rate_ * (a > 20 ? a : __builtin_log1pf(__builtin_expf(a)));
      betas_[token] = logistic(scalar_at(layer_.element, layer_.projected, row + layer_.b_column));
    }
  }

  void go_to(Index start) {
    start_ = start;
    count_ = least(kChunk, tokens_.length - start);
  }

  // They are products of the tokens' own decays, which lose no digits.
  void make_decays() {
    float so_far = 1;
    for (int i = 0; i < count_; ++i) {
      const float decay = __builtin_expf(log_decays_[start_ + i]);
      so_far = so_far * decay < kLeastDecay ? 0 : so_far * decay;
      from_start_[i] = so_far;
      for (int at = 0; at < kChunk; at += kPack) {
        const Lanes earlier = i > 0 ? load<float>(between_.at(i - 1, 0), at) * decay : Lanes{};
        store<float>(between_.at(i, 0), at, earlier < kLeastDecay ? Lanes{} : earlier);
      }
      *between_.at(i, i) = 1;
    }
  }

  void make_solver_and_scores() const {
    for (int i = 0; i < count_; ++i) {
      Lanes row[kChunk / kPack] = {};
      for (int j = 0; j < i; ++j) {
        const float overlap = *kk_.at(start_ + i, j) * *between_.at(i, j);
#pragma GCC unroll 4
        for (int pack = 0; pack < kChunk / kPack; ++pack)
          row[pack] -= overlap * load<float>(solver_.at(j, 0), pack * kPack);
      }
#pragma GCC unroll 4
      for (int at = 0; at < kChunk; at += kPack) {
        const Lanes decays = load<float>(between_.at(i, 0), at);
        const Lanes solved = kLaneNumbers + at == i ? Lanes{} + 1 : row[at / kPack];
        store<float>(solver_.at(i, 0), at, decays == 0 ? Lanes{} : solved * betas_[start_ + i]);
        store<float>(scores_.at(i, 0), at,
                     decays == 0 ? Lanes{} : decays * load<float>(qk_.at(start_ + i, 0), at));
      }
    }
  }

  // Leaves to_end U in `lasting_`.
  void make_lasting(View written) const {
    for (int i = 0; i < count_; ++i)
      set_scaled(lasting_.at(i, 0), written.at(i, 0), to_end(i), value_dim_);
  }

  // Takes a memory or its gradient across the chunk: it decays, and gains a b.
  void carry(View memory, bool is_there, View a, View b, Extent extent) const {
    if (!is_there) return multiply<false>(memory, a, b, extent);
    for (Index row = 0; row < extent.rows; ++row)
      set_scaled(memory.at(row, 0), memory.at(row, 0), whole_decay(), extent.columns);
    multiply<true>(memory, a, b, extent);
  }

  float inverse_rms_of(const float* read) const {
    return 1 / __builtin_sqrtf(dot_of(read, read, value_dim_) / value_dim_ + layer_.norm_epsilon);
  }

  // Of the current chunk.
  void read_z(float* to, int i) const {
    prefetch_row(layer_.element, layer_.projected, z_offset(i + kRowsAhead, layer_.stride),
                 value_dim_);
    widen_row(layer_.element, to, layer_.projected, z_offset(i, layer_.stride), value_dim_);
  }
  Index token_at(int i) const { return tokens_.first + start_ + i; }
  Index z_offset(int i, Index stride) const {
    return token_at(i) * stride + layer_.channels + head_ * value_dim_;
  }
  View q() const { return q_.values().from(start_, 0); }
  View k() const { return k_.values().from(start_, 0); }
  View kept(float* all) const {
    return {all + (head_ * layer_.tokens + token_at(0)) * value_dim_, value_dim_};
  }
  float to_end(int i) const { return *between_.at(count_ - 1, i); }
  float whole_decay() const { return from_start_[count_ - 1]; }
  bool is_last() const { return start_ + count_ == tokens_.length; }

  const DeltaLayer& layer_;
  int key_dim_ = layer_.key_dim;
  int value_dim_ = layer_.value_dim;
  int group_ = layer_.value_heads / layer_.key_heads;
  float query_length_ = 1 / __builtin_sqrtf(key_dim_);
  Index longest_ = longest_sequence(layer_);
  Floats norm_{value_dim_};

  // Of the item. A token's row of `qk_` and `kk_` has its products with its chunk's keys.
  Stretch tokens_{};
  Channels q_{layer_, longest_, key_dim_};
  Channels k_{layer_, longest_, key_dim_};
  Floats q_factors_{longest_};
  Floats k_factors_{longest_};
  Matrix qk_{longest_, kChunk};
  Matrix kk_{longest_, kChunk};

  // Of the value head.
  Index head_ = 0;
  float rate_ = 0;
  Channels v_{layer_, longest_, value_dim_};
  Floats biased_a_{longest_};
  Floats log_decays_{longest_};
  Floats betas_{longest_};

  // Of the chunk.
  Index start_ = 0;
  Index count_ = 0;
  float from_start_[kChunk] = {};
  Matrix between_{kChunk, kChunk};
  Matrix solver_{kChunk, kChunk};
  Matrix scores_{kChunk, kChunk};
  Matrix lasting_{kChunk, value_dim_};
  Matrix transposed_{most(key_dim_, value_dim_), kChunk};

 private:
  void set_lengths(View rows, float length, float* factors) const {
    for (Index token = 0; token < tokens_.length; ++token) {
      float* row = rows.at(token, 0);
      factors[token] = length / __builtin_sqrtf(dot_of(row, row, key_dim_) + layer_.length_epsilon);
      set_scaled(row, row, factors[token], key_dim_);
    }
  }
};

class ForwardRule : DeltaRule {
 public:
  explicit ForwardRule(const DeltaNetForward& args) : DeltaRule(args), args_(args) {}

  void run(Index item) {
    const Index first_head = read_keys(item, args_.states);
    for (Index head = first_head; head < first_head + group_; ++head) {
      read_values(head, args_.states);
      v_.convolve();
      scan();
    }
  }

 private:
  void scan() {
    const DeltaStates& states = args_.states;
    const Index in_state = (tokens_.sequence * layer_.value_heads + head_) * key_dim_ * value_dim_;
    for (int row = 0; states.memory_before && row < key_dim_; ++row)
      set_scaled(memory_.at(row, 0), states.memory_before + in_state + row * value_dim_, 1,
                 value_dim_);
    for (Index start = 0; start < tokens_.length; start += kChunk) {
      go_to(start);
      make_decays();
      make_solver_and_scores();
      const bool remembers = start > 0 || states.memory_before;
      write_and_read(remembers);
      for (int i = 0; i < count_; ++i) finish(i);
      if (is_last() && !states.memory_after) break;
      make_lasting(written_);
      carry(memory_, remembers, k().transposed(), lasting_, {key_dim_, value_dim_, count_});
    }
    for (int row = 0; states.memory_after && row < key_dim_; ++row)
      set_scaled(states.memory_after + in_state + row * value_dim_, memory_.at(row, 0), 1,
                 value_dim_);
  }

  void write_and_read(bool remembers) const {
    const View v = v_.values().from(start_, 0);
    if (remembers) {
      multiply<false>(written_, k(), memory_, {count_, value_dim_, key_dim_});
      multiply<false>(read_, q(), memory_, {count_, value_dim_, key_dim_});
      for (int i = 0; i < count_; ++i) {
        add_scaled(v.at(i, 0), written_.at(i, 0), -from_start_[i], value_dim_);
        set_scaled(read_.at(i, 0), read_.at(i, 0), from_start_[i], value_dim_);
      }
    } else {
      clear_rows(read_, count_);
    }
    multiply_lower<false>(written_, solver_, v, count_, value_dim_);
    multiply_lower<true>(read_, scores_, written_, count_, value_dim_);
  }

  void finish(int i) const {
    const float* read = read_.at(i, 0);
    if (args_.read) {
      set_scaled(kept(args_.written).at(i, 0), written_.at(i, 0), 1, value_dim_);
      set_scaled(kept(args_.read).at(i, 0), read, 1, value_dim_);
    }
    const Index start = token_at(i) * args_.out.stride + head_ * value_dim_;
    prefetch_row(layer_.element, args_.out.values, start + kRowsAhead * args_.out.stride,
                 value_dim_);
    read_z(row_, i);
    const float inverse_rms = inverse_rms_of(read);
    for (int at = 0; at < value_dim_; at += kPack) {
      const Lanes z = load<float>(row_, at);
      store<float>(row_, at,
                   load<float>(read, at) * inverse_rms * load<float>(norm_, at) * z * logistic(z));
    }
    narrow_row(layer_.element, args_.out.values, start, row_, value_dim_);
  }

  const DeltaNetForward& args_;
  Matrix memory_{key_dim_, value_dim_};
  Matrix written_{kChunk, value_dim_};
  Matrix read_{kChunk, value_dim_};
  Floats row_{value_dim_};
};

// It holds the memories and their gradient transposed, which is how most of its products take them.
class BackwardRule : DeltaRule {
 public:
  explicit BackwardRule(const DeltaNetBackward& args) : DeltaRule(args), args_(args) {}

  void run(Index item) {
    const Index first_head = read_keys(item, {});
    const View sums[] = {d_q_, d_k_, d_qk_, d_kk_};
    for (const View sum : sums) clear_rows(sum, tokens_.length);
    for (Index head = first_head; head < first_head + group_; ++head) {
      read_values(head, {});
      remake_memories();
      scan();
      v_.backward(d_v_, args_);
    }
    for (Index start = 0; start < tokens_.length; start += kChunk) {
      go_to(start);
      const View d_k = d_k_.from(start, 0);
      const View d_qk = d_qk_.from(start, 0);
      const View d_kk = d_kk_.from(start, 0);
      multiply_lower<true>(d_q_.from(start, 0), d_qk, k(), count_, key_dim_);
      multiply_upper<true>(d_k, d_qk.transposed(), q(), count_, key_dim_);
      multiply_lower<true>(d_k, d_kk, k(), count_, key_dim_);
      multiply_upper<true>(d_k, d_kk.transposed(), k(), count_, key_dim_);
    }
    through_lengths(d_q_, q_.values(), query_length_, q_factors_);
    through_lengths(d_k_, k_.values(), 1, k_factors_);
    q_.backward(d_q_, args_);
    k_.backward(d_k_, args_);
  }

 private:
  View memory_before(Index start) const {
    return memories_.from((start / kChunk - 1) * value_dim_, 0);
  }

  void remake_memories() {
    for (Index start = 0; start + kChunk < tokens_.length; start += kChunk) {
      go_to(start);
      make_decays();
      make_lasting(kept(args_.written));
      const View after = memory_before(start + kChunk);
      if (start > 0)
        std::memcpy(after.first, memory_before(start).first,
                    value_dim_ * after.row_step * sizeof(float));
      carry(after, start > 0, lasting_.transposed(), k(), {value_dim_, key_dim_, count_});
    }
  }

  void scan() {
    std::memset(d_norm_, 0, value_dim_ * sizeof(float));
    d_a_log_ = 0;
    d_dt_bias_ = 0;
    for (Index start = (tokens_.length - 1) / kChunk * kChunk; start >= 0; start -= kChunk) {
      go_to(start);
      make_decays();
      make_solver_and_scores();
      std::memset(d_log_decays_, 0, sizeof(d_log_decays_));
      for (int i = 0; i < count_; ++i) through_norm(i);
      if (is_last()) {
        clear_rows(d_written_, count_);
      } else {
        through_memory_after();
      }
      multiply_upper<true>(d_written_, scores_.transposed(), d_read_, count_, value_dim_);
      multiply_upper<false>(d_v(), solver_.transposed(), d_written_, count_, value_dim_);
      through_pairs();
      if (start > 0) through_memory_before();
      for (int i = 0; i < count_; ++i) through_gates(i);
    }
    const Index part = tokens_.sequence * layer_.value_heads + head_;
    if (args_.d_norm_parts)
      set_scaled(args_.d_norm_parts + part * value_dim_, d_norm_, 1, value_dim_);
    if (!args_.d_decay_parts) return;
    args_.d_decay_parts[2 * part] = d_a_log_;
    args_.d_decay_parts[2 * part + 1] = d_dt_bias_;
  }

  void through_norm(int i) const {
    const float* read = kept(args_.read).at(i, 0);
    float* d_read = d_read_.at(i, 0);
    const auto in_d_out = [&](int row) {
      return (token_at(row) * layer_.value_heads + head_) * value_dim_;
    };
    prefetch_row(layer_.element, args_.d_out, in_d_out(i + kRowsAhead), value_dim_);
    prefetch_row(layer_.element, args_.d_projected.values,
                 z_offset(i + kRowsAhead, args_.d_projected.stride), value_dim_);
    widen_row(layer_.element, d_read, args_.d_out, in_d_out(i), value_dim_);
    read_z(row_, i);
    const float inverse_rms = inverse_rms_of(read);
    for (int at = 0; at < value_dim_; at += kPack) {
      const Lanes d_out = load<float>(d_read, at);
      const Lanes normed = load<float>(read, at) * inverse_rms;
      const Lanes weight = load<float>(norm_, at);
      const Lanes z = load<float>(row_, at);
      const Lanes open = logistic(z);
      store<float>(row_, at, d_out * normed * weight * open * (1 + z * (1 - open)));
      store<float>(d_norm_, at, load<float>(d_norm_, at) + d_out * z * open * normed);
      store<float>(d_read, at, d_out * z * open * weight * inverse_rms);
    }
    add_scaled(d_read, read,
               -dot_of(d_read, read, value_dim_) * inverse_rms * inverse_rms / value_dim_,
               value_dim_);
    narrow_row(layer_.element, args_.d_projected.values, z_offset(i, args_.d_projected.stride),
               row_, value_dim_);
  }

  // A token's decay lies on the way of all that was written before it, to the chunk's end.
  void through_memory_after() {
    const View written = kept(args_.written);
    transpose(d_memory_straight_, d_memory_, value_dim_, key_dim_);
    multiply<false>(d_written_, k(), d_memory_straight_, {count_, value_dim_, key_dim_});
    make_lasting(written);
    multiply<true>(d_k_.from(start_, 0), lasting_, d_memory_, {count_, key_dim_, value_dim_});
    float earlier = 0;
    for (int row = 0; start_ > 0 && row < value_dim_; ++row)
      earlier += dot_of(memory_before(start_).at(row, 0), d_memory_.at(row, 0), key_dim_);
    earlier *= whole_decay();
    for (int i = 0; i < count_; ++i) {
      d_log_decays_[i] += earlier;
      set_scaled(d_written_.at(i, 0), d_written_.at(i, 0), to_end(i), value_dim_);
      earlier += dot_of(d_written_.at(i, 0), written.at(i, 0), value_dim_);
    }
  }

  // It lies between each token before it and each from it on.
  void through_pairs() {
    const View written = kept(args_.written);
    for (int i = 0; i < count_; ++i) set_scaled(lasting_.at(i, 0), written.at(i, 0), 1, value_dim_);
    transpose(transposed_, lasting_, count_, value_dim_);
    multiply<false>(read_pairs_, d_read_, transposed_, {count_, count_, value_dim_});
    multiply<false>(value_pairs_, d_v(), transposed_, {count_, count_, value_dim_});
    Lanes later[kChunk / kPack] = {};
    for (int i = static_cast<int>(count_) - 1; i >= 0; --i) {
      Lanes across{};
      for (int at = 0; at <= i; at += kPack) {
        const auto pack_of = [&](const float* row) { return load<float>(row, at); };
        const Integers j = kLaneNumbers + at;
        const Lanes decays = pack_of(between_.at(i, 0));
        const Lanes d_qk = j <= i ? decays * pack_of(read_pairs_.at(i, 0)) : Lanes{};
        const Lanes d_kk = j < i ? -decays * pack_of(value_pairs_.at(i, 0)) : Lanes{};
        const Index token = start_ + i;
        store<float>(d_qk_.at(token, 0), at, pack_of(d_qk_.at(token, 0)) + d_qk);
        store<float>(d_kk_.at(token, 0), at, pack_of(d_kk_.at(token, 0)) + d_kk);
        later[at / kPack] += d_qk * pack_of(qk_.at(token, 0)) + d_kk * pack_of(kk_.at(token, 0));
        across += j < i ? later[at / kPack] : Lanes{};
      }
      d_log_decays_[i] += sum_of(across);
    }
  }

  // And it lies on the way of the memory before the chunk, to each token from it on.
  void through_memory_before() {
    // The gradients of Q S and of K S.
    const View d_qs = d_read_;
    const View d_ks = d_written_;
    for (int i = 0; i < count_; ++i) {
      set_scaled(d_qs.at(i, 0), d_read_.at(i, 0), from_start_[i], value_dim_);
      set_scaled(d_ks.at(i, 0), d_v().at(i, 0), -from_start_[i], value_dim_);
    }
    const auto recall = [&](View d_product, View rows, View d_rows) {
      multiply<false>(term_, d_product, memory_before(start_), {count_, key_dim_, value_dim_});
      float later = 0;
      for (Index i = count_ - 1; i >= 0; --i) {
        add_scaled(d_rows.at(start_ + i, 0), term_.at(i, 0), 1, key_dim_);
        later += dot_of(term_.at(i, 0), rows.at(i, 0), key_dim_);
        d_log_decays_[i] += later;
      }
    };
    recall(d_qs, q(), d_q_);
    recall(d_ks, k(), d_k_);
    carry(d_memory_, !is_last(), d_qs.transposed(), q(), {value_dim_, key_dim_, count_});
    multiply<true>(d_memory_, d_ks.transposed(), k(), {value_dim_, key_dim_, count_});
  }

  void through_gates(int i) {
    const float beta = betas_[start_ + i];
    // Both u and the gradient of v are in proportion to beta.
    const float d_b = beta > 0 ? *value_pairs_.at(i, i) / beta * (1 - beta) : 0;
    const float d_a = -d_log_decays_[i] * rate_ * logistic(biased_a_[start_ + i]);
    d_a_log_ += d_log_decays_[i] * log_decays_[start_ + i];
    d_dt_bias_ += d_a;
    const Index row = token_at(i) * args_.d_projected.stride + head_;
    with_type(layer_.element, [&]<class T>(T) {
      store<T>(args_.d_projected.values, row + layer_.b_column, Lanes{} + d_b, 1);
      store<T>(args_.d_projected.values, row + layer_.a_column, Lanes{} + d_a, 1);
    });
  }

  void through_lengths(View d, View rows, float length, const float* factors) const {
    for (Index token = 0; token < tokens_.length; ++token) {
      float* d_row = d.at(token, 0);
      const float along = dot_of(d_row, rows.at(token, 0), key_dim_) / (length * length);
      add_scaled(d_row, rows.at(token, 0), -along, key_dim_);
      set_scaled(d_row, d_row, factors[token], key_dim_);
    }
  }

  View d_v() const { return d_v_.from(start_, 0); }

  const DeltaNetBackward& args_;
  // Summed over the value heads of an item.
  Matrix d_q_{longest_ + layer_.taps, key_dim_};
  Matrix d_k_{longest_ + layer_.taps, key_dim_};
  Matrix d_qk_{longest_, kChunk};
  Matrix d_kk_{longest_, kChunk};

  // Of the value head. The first chunk has no memory before it.
  Matrix memories_{(longest_ - 1) / kChunk * value_dim_, key_dim_};
  Matrix d_memory_{value_dim_, key_dim_};
  Matrix d_v_{longest_ + layer_.taps, value_dim_};
  Floats d_norm_{value_dim_};
  float d_a_log_ = 0;
  float d_dt_bias_ = 0;

  // Of the chunk.
  Matrix d_memory_straight_{key_dim_, value_dim_};
  Matrix d_read_{kChunk, value_dim_};
  Matrix d_written_{kChunk, value_dim_};
  // The gradients of O and of V, each times U'.
  Matrix read_pairs_{kChunk, kChunk};
  Matrix value_pairs_{kChunk, kChunk};
  Matrix term_{kChunk, key_dim_};
  Floats row_{value_dim_};
  float d_log_decays_[kChunk] = {};
};

}  // namespace

void run(const DeltaNetForward& args, Items items) {
  ForwardRule rule(args);
  for (Index item = items.begin; item < items.end; ++item) rule.run(item);
}

void run(const DeltaNetBackward& args, Items items) {
  BackwardRule rule(args);
  for (Index item = items.begin; item < items.end; ++item) rule.run(item);
}

}  // namespace hone::kernels::host
