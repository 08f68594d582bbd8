#pragma once

#include <optional>
#include <span>
#include <vector>

#include "data/examples/token_file.h"
#include "worker/engine/engine.h"

namespace hone::train {

using Ids = std::span<const std::int32_t>;

struct LabelledBatch {
  models::Batch batch;
  // One for each of `batch.output_rows`.
  at::Tensor labels;
};

// Lays sequences out in one flat row on the host, and their sources in another, and sends all of it
// to the device in one copy that does not wait.
class BatchBuilder {
 public:
  // A whole example, with outputs for the tokens whose successor has a label. Dropout, if there is
  // a key, is a function of it and of the position.
  void add_example(const data::Example& example, std::optional<std::uint64_t> dropout_key);

  // The next tokens of a sequence, with an output for the last. `cache_rows` has a row for each of
  // its tokens so far, these too. `parent` is its number in the cache's last pass, if it had one.
  void add_continuation(Ids ids, Ids cache_rows, std::optional<std::int32_t> parent);
  // Has the last `queries` tokens see a source: a new one, or one in the cache.
  void see_source(std::int64_t queries, Ids source, std::optional<std::uint64_t> dropout_key = {});
  void see_cached_source(std::int64_t queries, std::int64_t first_row, std::int64_t length);

  LabelledBatch build(const Engine& engine, models::KeyValueCache* cache = nullptr) const;

 private:
  struct Row {
    std::vector<std::int32_t> ids;
    std::vector<std::int32_t> positions;
    std::vector<std::int32_t> bounds = {0};
    std::vector<std::int32_t> token_keys;
    ops::Sequences sequences;
    // Of the tokens of images.
    std::vector<std::int32_t> image_ids;
    std::vector<std::int32_t> image_rows;

    void add(Ids tokens, std::int64_t first_position, std::optional<std::uint64_t> dropout_key);
  };

  Row own_;
  Row sources_;
  ops::Sequences across_;
  std::vector<std::int32_t> output_rows_;
  std::vector<std::int32_t> labels_;
  std::vector<std::int32_t> cache_rows_;
  std::vector<std::int32_t> parents_;
};

}  // namespace hone::train
