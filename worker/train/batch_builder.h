#pragma once

#include <optional>
#include <span>
#include <vector>

#include "worker/models/batch.h"

namespace hone::train {

struct LabelledBatch {
  models::Batch batch;
  // One for each of `batch.output_rows`.
  at::Tensor labels;
};

// Lays sequences out in one flat row on the host, and sends all of it to the device in one copy
// that does not wait.
class BatchBuilder {
 public:
  // A whole example, with outputs for the tokens whose successor has a label. Dropout, if there is
  // a key, is a function of it and of the position.
  void add_example(std::span<const std::int32_t> ids, std::span<const std::int32_t> labels,
                   std::optional<std::uint64_t> dropout_key);
  // The next tokens of a sequence that has `cached` tokens in the cache from row `cache_start` on,
  // with an output for the last.
  void add_continuation(std::span<const std::int32_t> ids, std::int64_t cache_start,
                        std::int64_t cached);

  LabelledBatch build(at::Device device, models::KeyValueCache* cache = nullptr) const;

 private:
  void add_tokens(std::span<const std::int32_t> ids, std::int64_t first_position);

  ops::Sequences sequences_;
  std::vector<std::int32_t> ids_;
  std::vector<std::int32_t> positions_;
  std::vector<std::int32_t> bounds_ = {0};
  std::vector<std::int32_t> output_rows_;
  std::vector<std::int32_t> labels_;
  std::vector<std::int32_t> token_keys_;
  std::vector<std::int32_t> cache_rows_;
};

}  // namespace hone::train
