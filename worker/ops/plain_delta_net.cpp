#include "worker/ops/plain_delta_net.h"

#include <numeric>

#include "worker/ops/norm.h"
#include "worker/ops/transfer.h"

namespace hone::ops {
namespace {

using Lengths = std::vector<std::int64_t>;
using RowNumbers = std::vector<std::int32_t>;

constexpr std::int64_t kLongestPlainChunk = 64;

// `earlier` is [sequences, taps - 1, channels], and becomes the last inputs of each sequence.
Tensor convolve_plainly(const Tensor& x, const Tensor& weight, const Lengths& lengths,
                        Tensor& earlier) {
  const std::int64_t reach = earlier.size(1);
  const Tensor inputs = at::cat({earlier.flatten(0, 1).to(at::kFloat), x});
  // The rows of `inputs` that each tap takes, and then those that are left for later tokens.
  std::vector<RowNumbers> rows(reach + 2);
  std::int64_t first = std::ssize(lengths) * reach;
  for (std::int64_t sequence = 0; const std::int64_t length : lengths) {
    const auto row_at = [&](std::int64_t position) {
      return static_cast<std::int32_t>(position + (position < 0 ? (sequence + 1) * reach : first));
    };
    for (std::int64_t tap = 0; tap <= reach; ++tap) {
      for (std::int64_t position = 0; position < length; ++position)
        rows[tap].push_back(row_at(position + tap - reach));
    }
    for (std::int64_t position = length - reach; position < length; ++position)
      rows.back().push_back(row_at(position));
    first += length;
    ++sequence;
  }
  const Tensors sent = send_together({rows.begin(), rows.end()}, x.device());
  earlier = inputs.index_select(0, sent.back()).view(earlier.sizes()).to(earlier.scalar_type());
  Tensor sum = inputs.index_select(0, sent[0]) * weight.select(1, 0);
  for (std::int64_t tap = 1; tap <= reach; ++tap)
    sum = sum + inputs.index_select(0, sent[tap]) * weight.select(1, tap);
  return at::silu(sum);
}

// The batch as chunks of one size: the first chunks of all sequences, then the second ones, and so
// on. The longest sequences come first, so those that a step still has are the first of them.
struct PaddedChunks {
  std::int64_t size;
  Lengths chunks_of_step;
  // The token in each place of the chunks, where one past the last is padding; and the reverse.
  Tensor tokens;
  Tensor places;
  // The sequences from the longest on; and the reverse.
  Tensor sequences;
  Tensor ranks;

  PaddedChunks(const Lengths& lengths, at::Device device)
      : size(std::min(std::ranges::max(lengths), kLongestPlainChunk)) {
    Lengths firsts(lengths.size());
    std::exclusive_scan(lengths.begin(), lengths.end(), firsts.begin(), std::int64_t{0});
    const auto total = static_cast<std::int32_t>(firsts.back() + lengths.back());
    RowNumbers order(lengths.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int one) { return lengths[one]; });
    RowNumbers rank_of(order.size());
    for (std::int32_t rank = 0; const int sequence : order) rank_of[sequence] = rank++;

    RowNumbers token_in;
    RowNumbers place_of(total);
    for (std::int64_t start = 0; start < lengths[order.front()]; start += size) {
      chunks_of_step.push_back(0);
      for (const int sequence : order) {
        if (lengths[sequence] <= start) break;
        ++chunks_of_step.back();
        for (std::int64_t position = start; position < start + size; ++position) {
          const auto token = static_cast<std::int32_t>(firsts[sequence] + position);
          const bool is_padding = position >= lengths[sequence];
          if (!is_padding) place_of[token] = static_cast<std::int32_t>(token_in.size());
          token_in.push_back(is_padding ? total : token);
        }
      }
    }
    const Tensors sent = send_together({token_in, place_of, order, rank_of}, device);
    tokens = sent[0];
    places = sent[1];
    sequences = sent[2];
    ranks = sent[3];
  }

  // From [tokens, heads, width] to [chunks, heads, size, width], filled up with zeros.
  Tensor cut(const Tensor& x) const {
    return at::constant_pad_nd(x, {0, 0, 0, 0, 0, 1})
        .index_select(0, tokens)
        .unflatten(0, {-1, size})
        .transpose(1, 2);
  }
  Tensor join(const Tensor& x) const {
    return x.transpose(1, 2).flatten(0, 1).index_select(0, places);
  }
};

// Token by token, the rule is
//
//   memory *= exp(log_decay);  memory += k (beta (v - memory' k))';  out = memory' q.
//
// Within a chunk, what the tokens write is the solution of a triangular system. All five are
// [chunks, heads, size, their width].
Tensor plain_delta_rule(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& beta,
                        const Tensor& log_decay, const PaddedChunks& chunks, Tensor& memory) {
  // Each span has its own sum. A difference of two running sums would lose a weak decay's digits
  // after a strong one.
  const Tensor between =
      log_decay.expand({-1, -1, -1, chunks.size}).tril(-1).cumsum(2).exp().tril();
  const Tensor from_start = log_decay.cumsum(2).exp();
  const Tensor system = (beta * k.matmul(k.mT()) * between).tril(-1);
  const Tensor solved = at::linalg_solve_triangular(system, beta * at::cat({v, from_start * k}, 3),
                                                    /*upper=*/false, /*left=*/true,
                                                    /*unitriangular=*/true);
  const auto by_step = [&](const Tensor& x) { return x.split_with_sizes(chunks.chunks_of_step); };
  const Tensors fresh = by_step(solved.slice(3, 0, v.size(3)));
  const Tensors recalling = by_step(solved.slice(3, v.size(3)));
  const Tensors reading = by_step(from_start * q);
  const Tensors scores = by_step(q.matmul(k.mT()) * between);
  const Tensors writing = by_step(k.mT() * between.slice(2, -1));
  const Tensors over_all = by_step(from_start.slice(2, -1));

  Tensor current = memory.index_select(0, chunks.sequences);
  Tensors finished;
  Tensors outputs;
  for (std::size_t step = 0; step < fresh.size(); ++step) {
    if (const std::int64_t count = chunks.chunks_of_step[step]; count < current.size(0)) {
      finished.push_back(current.detach().slice(0, count).clone());
      current = current.slice(0, 0, count);
    }
    const Tensor written = fresh[step] - recalling[step].matmul(current);
    outputs.push_back(reading[step].matmul(current) + scores[step].matmul(written));
    current = over_all[step] * current + writing[step].matmul(written);
  }
  finished.push_back(current.detach());
  std::ranges::reverse(finished);
  memory = at::cat(finished).index_select(0, chunks.ranks);
  return at::cat(outputs);
}

}  // namespace

Tensor plain_delta_net(const Tensor& projected, const DeltaNet& layer, const Lengths& lengths,
                       RecurrentState& state) {
  const auto wide = [](const Weight* weight) { return tracked(*weight).to(at::kFloat); };
  const std::int64_t heads = layer.value_heads;
  const std::int64_t keys = layer.key_heads * layer.key_dim;
  const std::int64_t values = heads * layer.value_dim;
  const Tensors parts =
      projected.to(at::kFloat).split_with_sizes({layer.channels(), values, heads, heads}, 1);
  const Tensors qkv = convolve_plainly(parts[0], wide(layer.convolution), lengths, state.inputs)
                          .split_with_sizes({keys, keys, values}, 1);

  const PaddedChunks chunks(lengths, projected.device());
  const auto by_head = [&](const Tensor& x) { return x.unflatten(1, {heads, -1}); };
  const auto unit = [&](const Tensor& x) {
    const Tensor own = x.unflatten(1, {layer.key_heads, 1, layer.key_dim});
    return (own * (own.square().sum(3, true) + DeltaNet::kLengthEpsilon).rsqrt())
        .expand({-1, -1, heads / layer.key_heads, -1})
        .flatten(1, 2);
  };
  const Tensor log_decay = -wide(layer.a_log).exp() * at::softplus(parts[3] + wide(layer.dt_bias));
  const Tensor read = chunks.join(plain_delta_rule(
      chunks.cut(unit(qkv[0]) / std::sqrt(layer.key_dim)), chunks.cut(unit(qkv[1])),
      chunks.cut(by_head(qkv[2])), chunks.cut(by_head(parts[2].sigmoid())),
      chunks.cut(by_head(log_decay)), chunks, state.memory));
  const Tensor normed = plain_rms_norm(read, *layer.norm, layer.epsilon).flatten(1);
  return (normed * at::silu(parts[1])).to(projected.scalar_type());
}

}  // namespace hone::ops
