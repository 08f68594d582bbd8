#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "data/examples/prefix_tree.h"
#include "worker/engine/engine.h"
#include "worker/engine/image_tables.h"

namespace hone::train {

using Ids = std::span<const std::int32_t>;

struct LabelledBatch {
  models::Batch batch;
  // One for each of `batch.output_rows`. Sequences that share a token and its label share an
  // output, and `label_repeats` then says how many do.
  at::Tensor labels;
  at::Tensor label_repeats;
  // For each use of an output: which one it is, the number of the sequence, and how many uses that
  // has had before.
  at::Tensor used_outputs;
  at::Tensor users;
  at::Tensor earlier_uses;
};

// Lays sequences out in one flat row on the host, and their sources in another, and sends all of it
// to the device in one copy that does not wait.
class BatchBuilder {
 public:
  // Whole examples, once for a batch. A head of logits gets outputs for the tokens whose successor
  // has a label, and a head of scores for those that it pools. Dropout, if there is a key, is a
  // function of it, of the example's index and of the position.
  void add_examples(Examples examples, const arch::Architecture& model,
                    const arch::Sharing& sharing, std::optional<std::uint64_t> step_key);

  // The next tokens of a sequence that a cache has the rest of, perhaps with an output for the
  // last. It began with `start`, which must outlive the builder, and the cache has it in `pages`.
  void add_continuation(Ids ids, std::int64_t first_position, bool has_output, Ids start,
                        Ids pages);
  // Has the encoder read a source, which the last `queries` tokens see.
  void see_source(std::int64_t queries, Ids source, std::optional<std::uint64_t> dropout_key = {});

  LabelledBatch build(const Engine& engine) const;

 private:
  struct Row {
    std::vector<std::int32_t> ids;
    std::vector<std::int32_t> positions;
    std::vector<std::int32_t> bounds = {0};
    std::vector<std::int32_t> token_keys;
    ops::Sequences sequences;

    void add(Ids tokens, std::int64_t first_position, std::optional<std::uint64_t> dropout_key);
  };

  // `path` has the row of each of the sequence's tokens.
  void add_labels(const data::Branch& branch, Ids path);
  void add_pooled(const data::Branch& branch, Ids path, const arch::ScoreHead& head);
  void use_output(const data::Branch& branch, std::int32_t output);

  Row own_;
  ImageTables images_;
  Row sources_;
  ops::Sequences across_;
  std::vector<std::int32_t> output_rows_;
  std::vector<std::int32_t> labels_;
  std::vector<std::int32_t> label_repeats_;
  std::vector<std::int32_t> used_outputs_;
  std::vector<std::int32_t> users_;
  std::vector<std::int32_t> earlier_uses_;
  std::vector<std::int32_t> repeats_;
  std::vector<std::int32_t> token_types_;
  bool shares_ = false;
  // By row and label.
  std::map<std::pair<std::int32_t, std::int32_t>, std::int32_t> outputs_;
};

}  // namespace hone::train
