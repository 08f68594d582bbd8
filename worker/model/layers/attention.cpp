#include "worker/model/layers/layer.h"
#include "worker/ops/gate.h"

namespace hone::models {
namespace {

class Attention final : public Layer {
 public:
  Attention(const arch::Attention& described, const Scope& scope)
      : qkv_(scope.linear(described.qkv)),
        output_(scope.linear(described.output)),
        rope_(described.rope.get()),
        lends_keys_(described.lends_keys),
        borrows_keys_(described.borrows_keys),
        image_sight_(described.image_sight),
        in_windows_(described.in_windows),
        layout_{.heads = described.heads,
                .kv_heads = borrows_keys_ ? 0 : described.kv_heads,
                .head_dim = described.head_dim,
                .norms_values = described.norms_values,
                .values_are_keys = described.values_are_keys,
                .has_gate = described.has_gate},
        options_{described.scale,
                 described.window,
                 scope.dropout(described.dropout),
                 described.causal,
                 described.has_relative_bias ? scope.relative_bias : ops::RelativeBias(),
                 described.soft_cap,
                 scope.tensor(described.sinks)} {
    if (!described.qk_norms) return;
    const Norm query = scope.norm(described.qk_norms->query);
    const Norm key = borrows_keys_ ? Norm() : scope.norm(described.qk_norms->key);
    if (!described.norms_each_head()) {
      wide_norms_ = {query, key};
      return;
    }
    layout_.q_norm = query.weight;
    layout_.k_norm = key.weight;
    layout_.epsilon = query.epsilon;
    layout_.norm_offset = query.offset;
  }

  Tensor forward(const Tensor& x, Slots& slots, const Batch& batch) const override {
    ops::Qkv heads = turned(project(x, batch), batch);
    if (rope_ && rope_->query_growth != 0) heads.q = grown(heads.q, batch);
    if (borrows_keys_) {
      heads.k = slots.at({Slot::Kind::kKeys, *borrows_keys_});
      heads.v = slots.at({Slot::Kind::kValues, *borrows_keys_});
    } else if (batch.cached) {
      Cache::Entry& entry = batch.cached->cache.entries[this];
      batch.cached->own.store(entry, {heads.k, heads.v});
      std::tie(heads.k, heads.v) = std::tie(entry.keys, entry.values);
    }
    if (lends_keys_) {
      slots[{Slot::Kind::kKeys, *lends_keys_}] = heads.k;
      slots[{Slot::Kind::kValues, *lends_keys_}] = heads.v;
    }
    Tensor out =
        batch.cached
            ? ops::paged_attention(batch.plan, heads, batch.cached->own.sequences, options_)
            : ops::attention(batch.plan, heads, in_windows_ ? batch.windows : batch.sequences,
                             options_, batch.token_keys);
    if (image_sight_ != arch::ImageSight::kCausal && batch.image_key_rows.defined())
      out = out.index_copy(0, batch.image_rows, attend_within_images(heads, batch));
    return output_.forward(layout_.has_gate ? ops::sigmoid_gated(batch.plan, out, heads.gate) : out,
                           batch);
  }

  void declare_slots(const Batch& /*batch*/, SlotUse& use) const override {
    for (const Slot::Kind kind : {Slot::Kind::kKeys, Slot::Kind::kValues}) {
      if (borrows_keys_) use.reads.insert({kind, *borrows_keys_});
      if (lends_keys_) use.writes.insert({kind, *lends_keys_});
    }
  }

 private:
  ops::Qkv turned(const Tensor& qkv, const Batch& batch) const {
    const ops::Angles angles = rope_ ? batch.angles.at(rope_) : ops::Angles();
    if (!rope_ || !rope_->turns_halves_apart)
      return ops::split_and_rotate(batch.plan, qkv, layout_, angles);
    const ops::Qkv heads = ops::split_and_rotate(batch.plan, qkv, layout_, {});
    return {ops::rotate_halves(heads.q, angles), ops::rotate_halves(heads.k, angles), heads.v};
  }

  // An image's tokens attend once more without the causal mask, to all up to their image's end. So
  // every kernel serves, and none needs a mask.
  Tensor attend_within_images(const ops::Qkv& heads, const Batch& batch) const {
    using Beyond = ops::AttentionOptions::Beyond;
    ops::AttentionOptions options = options_;
    options.causal = false;
    options.beyond = image_sight_ == arch::ImageSight::kWhole ? Beyond::kQueries : Beyond::kLater;
    const Tensor& keys = batch.image_key_rows;
    return ops::attention(
        batch.plan,
        {heads.q.index_select(0, batch.image_rows), heads.k.index_select(0, keys),
         heads.v.index_select(0, keys)},
        batch.image_sequences, options,
        batch.token_keys.defined() ? batch.token_keys.index_select(0, batch.image_rows) : Tensor());
  }

  Tensor grown(const Tensor& queries, const Batch& batch) const {
    if (std::ranges::max(batch.sequences.key_lengths) <= rope_->original_context) return queries;
    const Tensor spans = (batch.positions / rope_->original_context).floor();
    return queries *
           (1 + rope_->query_growth * spans.log1p()).to(queries.scalar_type()).view({-1, 1, 1});
  }

  Tensor project(const Tensor& x, const Batch& batch) const {
    Tensor qkv = qkv_.forward(x, batch);
    if (wide_norms_.empty()) return qkv;
    const std::int64_t keys = layout_.kv_heads * layout_.head_dim;
    ops::Tensors parts = qkv.split_with_sizes({layout_.heads * layout_.head_dim, keys, keys}, 1);
    for (auto part = parts.begin(); const Norm& norm : wide_norms_) {
      *part = norm.forward(part->contiguous(), batch);
      ++part;
    }
    return at::cat(parts, 1);
  }

  const Linear& qkv_;
  const Linear& output_;
  const arch::Rope* rope_;
  std::optional<std::size_t> lends_keys_;
  std::optional<std::size_t> borrows_keys_;
  arch::ImageSight image_sight_;
  bool in_windows_;
  ops::HeadLayout layout_;
  ops::AttentionOptions options_;
  // Of the queries and the keys, if they span all heads. Those of single heads are fused with RoPE.
  std::vector<Norm> wide_norms_;
};

class CrossAttention final : public Layer {
 public:
  CrossAttention(const arch::CrossAttention& described, const Scope& scope)
      : query_(scope.linear(described.query)),
        key_value_(scope.linear(described.key_value)),
        output_(scope.linear(described.output)),
        head_dim_(described.head_dim),
        options_{.scale = described.scale,
                 .dropout = scope.dropout(described.dropout),
                 .causal = false} {}

  Tensor forward(const Tensor& x, Slots& slots, const Batch& batch) const override {
    const Tensor& encoded = slots.at({Slot::Kind::kEncoded});
    const Tensor queries = by_head(query_.forward(x, batch));
    if (!batch.cached) {
      const auto [keys, values] = read_source(encoded, batch);
      return output_.forward(ops::attention(batch.plan, {queries, keys, values}, batch.across,
                                            options_, batch.token_keys),
                             batch);
    }
    const CachedPass::Pages& sources = batch.cached->sources;
    Cache::Entry& entry = batch.cached->cache.entries[this];
    if (encoded.defined()) sources.store(entry, read_source(encoded, batch));
    return output_.forward(ops::paged_attention(batch.plan, {queries, entry.keys, entry.values},
                                                sources.sequences, options_),
                           batch);
  }

  void declare_slots(const Batch& /*batch*/, SlotUse& use) const override {
    use.reads.insert({Slot::Kind::kEncoded});
  }

 private:
  Tensor by_head(const Tensor& rows) const { return rows.unflatten(1, {-1, head_dim_}); }

  Cache::Entry read_source(const Tensor& encoded, const Batch& batch) const {
    const Batch source{.token_keys = batch.source->token_keys, .plan = batch.plan};
    const ops::Tensors halves = by_head(key_value_.forward(encoded, source)).chunk(2, 1);
    return {halves[0], halves[1]};
  }

  const Linear& query_;
  const Linear& key_value_;
  const Linear& output_;
  std::int64_t head_dim_;
  ops::AttentionOptions options_;
};

}  // namespace

std::unique_ptr<Layer> make_layer(const arch::Attention& described, const Scope& scope) {
  return std::make_unique<Attention>(described, scope);
}

std::unique_ptr<Layer> make_layer(const arch::CrossAttention& described, const Scope& scope) {
  return std::make_unique<CrossAttention>(described, scope);
}

}  // namespace hone::models
