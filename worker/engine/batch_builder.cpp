#include "worker/engine/batch_builder.h"

#include <ranges>

#include "worker/ops/random.h"
#include "worker/ops/transfer.h"

namespace hone::train {

void BatchBuilder::Row::add(Ids tokens, std::int64_t first_position,
                            std::optional<std::uint64_t> dropout_key) {
  for (std::int64_t i = 0; i < std::ssize(tokens); ++i) {
    if (data::is_image_id(tokens[i])) {
      image_ids.push_back(tokens[i]);
      image_rows.push_back(static_cast<std::int32_t>(ids.size()));
    }
    // What is looked up for an image's token is replaced.
    ids.push_back(std::max(tokens[i], 0));
    positions.push_back(static_cast<std::int32_t>(first_position + i));
    if (dropout_key) token_keys.push_back(static_cast<std::int32_t>(ops::derive(*dropout_key, i)));
  }
  bounds.push_back(static_cast<std::int32_t>(ids.size()));
  sequences.query_lengths.push_back(std::ssize(tokens));
  sequences.key_lengths.push_back(first_position + std::ssize(tokens));
}

void BatchBuilder::add_example(const data::Example& example,
                               std::optional<std::uint64_t> dropout_key) {
  const data::Example target = example.target();
  const std::size_t start = own_.ids.size();
  own_.add(target.ids.first(example.decoder_size()), 0, dropout_key);
  if (target.size() < example.size())
    see_source(example.decoder_size(), example.ids.first(example.source_size()), dropout_key);
  for (std::size_t i = 1; i < target.ids.size(); ++i) {
    if (target.labels[i] == data::kNoLabel) continue;
    output_rows_.push_back(static_cast<std::int32_t>(start + i - 1));
    labels_.push_back(target.labels[i]);
  }
}

void BatchBuilder::add_continuation(Ids ids, Ids cache_rows, std::optional<std::int32_t> parent) {
  if (parent) parents_.push_back(*parent);
  own_.add(ids, std::ssize(cache_rows) - std::ssize(ids), {});
  cache_rows_.insert(cache_rows_.end(), cache_rows.end() - std::ssize(ids), cache_rows.end());
  own_.sequences.key_rows.insert(own_.sequences.key_rows.end(), cache_rows.begin(),
                                 cache_rows.end());
  output_rows_.push_back(own_.bounds.back() - 1);
}

void BatchBuilder::see_source(std::int64_t queries, Ids source,
                              std::optional<std::uint64_t> dropout_key) {
  sources_.add(source, 0, dropout_key);
  across_.query_lengths.push_back(queries);
  across_.key_lengths.push_back(std::ssize(source));
}

void BatchBuilder::see_cached_source(std::int64_t queries, std::int64_t first_row,
                                     std::int64_t length) {
  across_.query_lengths.push_back(queries);
  across_.key_lengths.push_back(length);
  for (std::int64_t row = first_row; row < first_row + length; ++row)
    across_.key_rows.push_back(static_cast<std::int32_t>(row));
}

LabelledBatch BatchBuilder::build(const Engine& engine, models::KeyValueCache* cache) const {
  const ops::Tensors sent =
      ops::send_together({own_.ids, own_.positions, own_.bounds, own_.token_keys, sources_.ids,
                          sources_.positions, sources_.bounds, sources_.token_keys, output_rows_,
                          cache_rows_, labels_, own_.image_rows, parents_},
                         engine.model.device());
  const auto batch_of = [](const Row& row, std::span<const at::Tensor> tensors) {
    models::Batch batch{.ids = tensors[0],
                        .positions = tensors[1],
                        .sequences = row.sequences,
                        .token_keys = row.token_keys.empty() ? at::Tensor() : tensors[3]};
    batch.sequences.query_bounds = batch.sequences.key_bounds = tensors[2];
    // A pass that has all of its keys need not read them back from the cache.
    if (row.sequences.key_rows.size() == row.ids.size()) batch.sequences.key_rows.clear();
    return batch;
  };
  models::Batch batch = batch_of(own_, sent);
  batch.output_rows = sent[8];
  batch.images = engine.images.images_for(own_.image_ids);
  batch.image_rows = sent[11];
  batch.cache = cache;
  if (cache) batch.cache_rows = sent[9].to(at::kLong);
  if (!std::ranges::equal(parents_, std::views::iota(0, std::ssize(parents_))))
    batch.parents = sent[12];
  batch.across = across_;
  if (!sources_.ids.empty()) {
    batch.source = std::make_shared<models::Batch>(batch_of(sources_, std::span(sent).subspan(4)));
    batch.across.query_bounds = batch.sequences.query_bounds;
    batch.across.key_bounds = batch.source->sequences.key_bounds;
  }
  return {batch, sent[10]};
}

}  // namespace hone::train
