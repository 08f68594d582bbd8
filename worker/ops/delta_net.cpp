#include "worker/ops/delta_net.h"

#include "worker/kernels/host_delta_net.h"
#include "worker/ops/dispatch.h"
#include "worker/ops/plain_delta_net.h"
#include "worker/ops/transfer.h"

namespace hone::ops {
namespace {

// A delta net and its input, which is all that either pass needs to describe itself to a kernel.
struct DeltaCall {
  KernelPlan plan;
  DeltaNet layer;
  Tensor projected;
  Tensor bounds;

  std::int64_t tokens() const { return projected.size(0); }
  std::int64_t sequences() const { return bounds.size(0) - 1; }
  std::int64_t value_width() const { return layer.value_heads * layer.value_dim; }
  Tensor new_result() const { return new_rows(plan, projected, tokens(), value_width()); }
  Tensor new_gradient() const { return new_rows(plan, projected, tokens(), projected.size(1)); }

  // Each pass asks anew, since sharded weights move.
  kernels::DeltaLayer described() const {
    const auto channels = static_cast<int>(layer.channels());
    return {.element = element_of(projected),
            .tokens = static_cast<int>(tokens()),
            .sequences = static_cast<int>(sequences()),
            .key_heads = static_cast<int>(layer.key_heads),
            .value_heads = static_cast<int>(layer.value_heads),
            .key_dim = static_cast<int>(layer.key_dim),
            .value_dim = static_cast<int>(layer.value_dim),
            .taps = static_cast<int>(layer.taps()),
            .channels = channels,
            .b_column = static_cast<int>(channels + value_width()),
            .a_column = static_cast<int>(channels + value_width() + layer.value_heads),
            .length_epsilon = DeltaNet::kLengthEpsilon,
            .norm_epsilon = static_cast<float>(layer.epsilon),
            .bounds = bounds.data_ptr<std::int32_t>(),
            .projected = projected.data_ptr(),
            .stride = projected.stride(0),
            .convolution = data_of(layer.convolution->value),
            .a_log = layer.a_log->value.data_ptr(),
            .dt_bias = layer.dt_bias->value.data_ptr(),
            .norm = data_of(layer.norm->value)};
  }
};

// Parts of the weights' gradients, which kernels write. Those of frozen weights are undefined.
struct DeltaWeightParts {
  Tensor convolution;
  Tensor decay;
  Tensor norm;

  DeltaWeightParts(const DeltaCall& call, std::int64_t convolutions, std::int64_t decays,
                   std::int64_t norms) {
    const DeltaNet& layer = call.layer;
    const auto room = [&](at::IntArrayRef shape) {
      return call.projected.new_empty(shape, at::kFloat);
    };
    if (layer.convolution->trained())
      convolution = room({convolutions, layer.channels(), layer.taps()});
    if (layer.a_log->trained() || layer.dt_bias->trained())
      decay = room({decays, layer.value_heads, 2});
    if (layer.norm->trained()) norm = room({norms, layer.value_dim});
  }

  void add_to(const DeltaNet& layer) const {
    if (convolution.defined()) layer.convolution->grad.add_(convolution.sum(0));
    if (norm.defined()) layer.norm->grad.add_(norm.sum(0));
    if (!decay.defined()) return;
    const Tensor both = decay.sum(0);
    if (layer.a_log->trained()) layer.a_log->grad.add_(both.select(1, 0));
    if (layer.dt_bias->trained()) layer.dt_bias->grad.add_(both.select(1, 1));
  }
};

Recording delta_net_on_cpu(const DeltaCall& call, const kernels::DeltaStates& states, bool keeps) {
  const auto new_kept = [&] {
    return keeps ? call.projected.new_empty({call.tokens(), call.value_width()}, at::kFloat)
                 : Tensor();
  };
  const Tensor written = new_kept();
  const Tensor read = new_kept();
  const auto run = [call](const auto& args) {
    in_parallel(typeid(args), call.layer.key_heads * call.sequences(),
                call.projected.numel() * call.layer.key_dim,
                [&](kernels::host::Items some) { kernels::host::run(args, some); });
  };
  const Tensor out = call.new_result();
  run(kernels::host::DeltaNetForward{call.described(), rows_of(out), floats_of(written),
                                     floats_of(read), states});

  const auto backward = [=](const Tensors& d) {
    const Tensor d_out = d[0].contiguous();
    const Tensor d_projected = call.new_gradient();
    const DeltaWeightParts parts(call, call.sequences(), call.sequences(),
                                 call.sequences() * call.layer.value_heads);
    run(kernels::host::DeltaNetBackward{call.described(), d_out.data_ptr(), floats_of(written),
                                        floats_of(read), rows_of(d_projected),
                                        floats_of(parts.convolution), floats_of(parts.decay),
                                        floats_of(parts.norm)});
    parts.add_to(call.layer);
    return Tensors{d_projected};
  };
  return {{out}, backward};
}

// The sequences cut into the convolution's runs and the rule's chunks, on the device.
class DeltaSpans {
 public:
  DeltaSpans(const std::vector<std::int64_t>& lengths, const Tensor& like) {
    const int chunk_size = kernels::delta_chunk_size(element_of(like));
    std::vector<std::int32_t> runs;
    std::vector<std::int32_t> chunks;
    std::vector<std::int32_t> chunk_bounds = {0};
    for (int sequence = 0, first = 0; sequence < std::ssize(lengths); ++sequence) {
      const auto length = static_cast<int>(lengths[sequence]);
      const auto cut = [&](std::vector<std::int32_t>& spans, int size) {
        for (int at = 0; at < length; at += size)
          spans.insert(spans.end(), {first + at, std::min(size, length - at), sequence, at});
      };
      cut(runs, kernels::kDeltaRun);
      cut(chunks, chunk_size);
      chunk_bounds.push_back(static_cast<std::int32_t>(chunks.size() / kFields));
      first += length;
    }
    sent_ = send_together({runs, chunks, chunk_bounds}, like.device());
  }

  int run_count() const { return static_cast<int>(sent_[0].size(0) / kFields); }
  int chunk_count() const { return static_cast<int>(sent_[1].size(0) / kFields); }
  const kernels::TokenSpan* runs() const { return spans_in(sent_[0]); }
  const kernels::TokenSpan* chunks() const { return spans_in(sent_[1]); }
  const std::int32_t* chunk_bounds() const { return sent_[2].data_ptr<std::int32_t>(); }

 private:
  static constexpr int kFields = sizeof(kernels::TokenSpan) / sizeof(std::int32_t);

  static const kernels::TokenSpan* spans_in(const Tensor& table) {
    return static_cast<const kernels::TokenSpan*>(data_of(table));
  }

  Tensors sent_;
};

Tensor convolve_on_card(const DeltaCall& call, const DeltaSpans& spans,
                        const kernels::DeltaStates& states) {
  Tensor mixed = call.projected.new_empty({call.tokens(), call.layer.channels()});
  launch(kernels::DeltaConvolution{call.described(), spans.run_count(), spans.runs(),
                                   data_of(mixed), states},
         stream_of(mixed));
  return mixed;
}

// What the scans take of each chunk. It is quick to make, so the backward pass makes it again.
class SolvedChunks {
 public:
  SolvedChunks(const DeltaCall& call, const DeltaSpans& spans, const kernels::DeltaStates& states)
      : mixed_(convolve_on_card(call, spans, states)),
        decays_(mixed_.new_empty({call.tokens(), call.layer.value_heads, 2}, at::kFloat)),
        matrices_(mixed_.new_empty({2, call.tokens(), call.layer.value_heads,
                                    kernels::delta_chunk_size(element_of(mixed_))})),
        args_{call.described(),      spans.chunk_count(),
              spans.chunks(),        spans.chunk_bounds(),
              data_of(mixed_),       static_cast<kernels::ChunkDecays*>(data_of(decays_)),
              data_of(matrices_[0]), data_of(matrices_[1])} {
    launch(kernels::DeltaSolve{args_}, stream_of(mixed_));
  }

  const kernels::DeltaChunks& args() const { return args_; }

 private:
  Tensor mixed_;
  Tensor decays_;
  Tensor matrices_;
  kernels::DeltaChunks args_;
};

Tensor delta_net_backward_on_card(const DeltaCall& call, const DeltaSpans& spans,
                                  const Tensor& written, const Tensor& read, const Tensor& d_out) {
  const DeltaNet& layer = call.layer;
  const kernels::Stream stream = stream_of(read);
  const std::int64_t blocks =
      backward_blocks(call.plan, (read.numel() - 1) / (kernels::kThreads * kernels::kPack) + 1);
  const DeltaWeightParts parts(call, spans.run_count(), spans.chunk_count(),
                               blocks * kernels::kThreads / kernels::kWarp);
  Tensor d_projected = call.new_gradient();
  const Tensor d_read = at::empty_like(read);
  launch(kernels::DeltaNormBackward{call.described(), static_cast<int>(blocks), data_of(read),
                                    data_of(d_out), data_of(d_read), rows_of(d_projected),
                                    floats_of(parts.norm)},
         stream);

  const SolvedChunks solved(call, spans, {});
  const Tensor memories = read.new_empty({2, spans.chunk_count() - call.sequences(),
                                          layer.value_heads, layer.key_dim, layer.value_dim});
  const Tensor d_q = at::empty_like(read);
  const Tensor d_k = at::empty_like(read);
  const Tensor d_v = at::empty_like(read);
  const kernels::DeltaScanBackward scan{solved.args(),        data_of(written),     data_of(d_read),
                                        data_of(memories[0]), data_of(memories[1]), data_of(d_v)};
  launch(scan, stream);
  launch(kernels::DeltaChunkBackward{scan, data_of(d_q), data_of(d_k), rows_of(d_projected),
                                     floats_of(parts.decay)},
         stream);
  launch(kernels::DeltaConvolutionBackward{call.described(), spans.run_count(), spans.runs(),
                                           data_of(d_q), data_of(d_k), data_of(d_v),
                                           rows_of(d_projected), floats_of(parts.convolution)},
         stream);
  parts.add_to(layer);
  return d_projected;
}

Recording delta_net_on_card(const DeltaCall& call, const std::vector<std::int64_t>& lengths,
                            const kernels::DeltaStates& states, bool keeps) {
  const DeltaSpans spans(lengths, call.projected);
  const Tensor read = call.projected.new_empty({call.tokens(), call.value_width()});
  const Tensor written = keeps ? at::empty_like(read) : Tensor();
  const kernels::Stream stream = stream_of(read);
  if (states.memory_after && call.tokens() == call.sequences()) {
    const Tensor mixed = convolve_on_card(call, spans, states);
    launch(kernels::DeltaStep{call.described(), data_of(mixed), data_of(read), states}, stream);
  } else {
    const SolvedChunks solved(call, spans, states);
    launch(kernels::DeltaScan{solved.args(), data_of(written), data_of(read), states}, stream);
  }
  const Tensor out = call.new_result();
  launch(kernels::DeltaNorm{call.described(), data_of(read), rows_of(out)}, stream);
  return {
      {out}, [=](const Tensors& d) {
        return Tensors{delta_net_backward_on_card(call, spans, written, read, d[0].contiguous())};
      }};
}

bool suits_kernels(const DeltaNet& layer, const Tensor& projected) {
  if (projected.is_cpu())
    return layer.key_dim % (2 * kernels::kPack) == 0 && layer.value_dim % (2 * kernels::kPack) == 0;
  return layer.taps() == kernels::kDeltaTaps && layer.key_dim == layer.value_dim &&
         (layer.key_dim == kernels::kDeltaHead || layer.key_dim == kernels::kSmallDeltaHead);
}

RecurrentState new_state(const Tensor& projected, const DeltaNet& layer, std::int64_t sequences) {
  return {projected.new_empty({sequences, layer.taps() - 1, layer.channels()}),
          projected.new_empty({sequences, layer.value_heads, layer.key_dim, layer.value_dim},
                              at::kFloat)};
}

Tensor delta_net_by_twin(const Tensor& projected, const DeltaNet& layer,
                         const std::vector<std::int64_t>& lengths, RecurrentState* state) {
  const auto go_on = [layer, lengths](const Tensor& input, RecurrentState& from) {
    if (!from.memory.defined()) {
      from = new_state(input, layer, std::ssize(lengths));
      from.inputs.zero_();
      from.memory.zero_();
    }
    return plain_delta_net(input, layer, lengths, from);
  };
  if (state) return go_on(projected, *state);
  // Autograd would keep many fp32 values for each one of the result.
  return recomputed({projected}, [go_on](const Tensors& inputs) {
    RecurrentState none;
    return Tensors{go_on(inputs[0], none)};
  })[0];
}

}  // namespace

Tensor delta_net(const KernelPlan& plan, const Tensor& projected, const DeltaNet& layer,
                 const Sequences& sequences, RecurrentState* state) {
  if (sequences.tree) {
    const Sequences paths{sequences.key_lengths, sequences.key_lengths, sequences.key_bounds,
                          sequences.key_bounds};
    return delta_net(plan, along_paths(plan, projected, sequences), layer, paths)
        .index_select(0, sequences.tree->own_places);
  }
  const std::vector<std::int64_t>& lengths = sequences.query_lengths;
  TORCH_CHECK(std::ranges::min(lengths) > 0, "a delta net was given a sequence without tokens");
  if (!plan.has(Kernel::kDeltaRule) || !suits_kernels(layer, projected))
    return delta_net_by_twin(projected, layer, lengths, state);

  // A card reads and writes whole packs.
  const std::int64_t lacking = projected.is_cpu() ? 0 : -projected.size(1) & (kernels::kPack - 1);
  const Tensor rows = lacking > 0 ? at::constant_pad_nd(projected, {0, lacking}) : projected;
  const auto forward = [&](const kernels::DeltaStates& states, bool keeps) {
    const DeltaCall call{plan, layer, rows.is_cpu() && rows.stride(1) == 1 ? rows : as_rows(rows),
                         sequences.query_bounds};
    return rows.is_cpu() ? delta_net_on_cpu(call, states, keeps)
                         : delta_net_on_card(call, lengths, states, keeps);
  };
  if (state) {
    const RecurrentState after = new_state(projected, layer, std::ssize(lengths));
    const Recording pass =
        forward({data_of(state->inputs), data_of(after.inputs),
                 static_cast<float*>(data_of(state->memory)), floats_of(after.memory)},
                /*keeps=*/false);
    *state = after;
    return pass.outputs[0];
  }
  const bool trains = std::ranges::any_of(
      std::array{layer.convolution, layer.a_log, layer.dt_bias, layer.norm}, is_trained);
  const bool keeps = at::GradMode::is_enabled() && (trains || projected.requires_grad());
  return record({rows}, trains, [&] { return forward({}, keeps); })[0];
}

}  // namespace hone::ops
