#include "worker/train/batch_builder.h"

#include "data/token_file.h"
#include "worker/ops/random.h"

namespace hone::train {
namespace {

ops::Tensors send_together(std::initializer_list<std::span<const std::int32_t>> arrays,
                           at::Device device) {
  std::vector<std::int64_t> sizes;
  std::int64_t total = 0;
  for (const auto& array : arrays) total += sizes.emplace_back(std::ssize(array));
  const at::Tensor host =
      at::empty({total}, at::TensorOptions(at::kInt).pinned_memory(!device.is_cpu()));
  auto* next = host.data_ptr<std::int32_t>();
  for (const auto& array : arrays) next = std::ranges::copy(array, next).out;
  return host.to(device, at::kInt, /*non_blocking=*/true).split_with_sizes(sizes);
}

}  // namespace

void BatchBuilder::add_tokens(std::span<const std::int32_t> ids, std::int64_t first_position) {
  ids_.insert(ids_.end(), ids.begin(), ids.end());
  for (std::int64_t i = 0; i < std::ssize(ids); ++i) {
    positions_.push_back(static_cast<std::int32_t>(first_position + i));
  }
  bounds_.push_back(static_cast<std::int32_t>(ids_.size()));
  sequences_.query_lengths.push_back(std::ssize(ids));
}

void BatchBuilder::add_example(std::span<const std::int32_t> ids,
                               std::span<const std::int32_t> labels,
                               std::optional<std::uint64_t> dropout_key) {
  const std::size_t start = ids_.size();
  add_tokens(ids, 0);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (dropout_key) token_keys_.push_back(static_cast<std::int32_t>(ops::derive(*dropout_key, i)));
    if (i + 1 == ids.size() || labels[i + 1] == data::kNoLabel) continue;
    output_rows_.push_back(static_cast<std::int32_t>(start + i));
    labels_.push_back(labels[i + 1]);
  }
}

void BatchBuilder::add_continuation(std::span<const std::int32_t> ids, std::int64_t cache_start,
                                    std::int64_t cached) {
  add_tokens(ids, cached);
  const std::int64_t length = cached + std::ssize(ids);
  for (std::int64_t i = cached; i < length; ++i) {
    cache_rows_.push_back(static_cast<std::int32_t>(cache_start + i));
  }
  sequences_.keys.push_back({cache_start, length});
  output_rows_.push_back(bounds_.back() - 1);
}

LabelledBatch BatchBuilder::build(at::Device device, models::KeyValueCache* cache) const {
  const ops::Tensors sent = send_together(
      {bounds_, ids_, positions_, output_rows_, token_keys_, cache_rows_, labels_}, device);
  models::Batch batch{.ids = sent[1],
                      .positions = sent[2],
                      .sequences = sequences_,
                      .output_rows = sent[3],
                      .token_keys = token_keys_.empty() ? at::Tensor() : sent[4],
                      .cache = cache,
                      .cache_rows = cache ? sent[5].to(at::kLong) : at::Tensor()};
  batch.sequences.query_bounds = sent[0];
  return {batch, sent[6]};
}

}  // namespace hone::train
