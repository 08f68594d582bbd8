#include "worker/engine/batch_builder.h"

#include "worker/ops/random.h"
#include "worker/ops/transfer.h"

namespace hone::train {

void BatchBuilder::Row::add(Ids tokens, std::int64_t first_position,
                            std::optional<std::uint64_t> dropout_key) {
  for (std::int64_t i = 0; i < std::ssize(tokens); ++i) {
    ids.push_back(tokens[i]);
    positions.push_back(static_cast<std::int32_t>(first_position + i));
    if (dropout_key) token_keys.push_back(static_cast<std::int32_t>(ops::derive(*dropout_key, i)));
  }
  bounds.push_back(static_cast<std::int32_t>(ids.size()));
  sequences.query_lengths.push_back(std::ssize(tokens));
  sequences.key_lengths.push_back(first_position + std::ssize(tokens));
}

void BatchBuilder::add_examples(Examples examples, const arch::Architecture& model,
                                const arch::Sharing& sharing,
                                std::optional<std::uint64_t> step_key) {
  const std::vector<data::Branch> branches = data::branches_of(examples, sharing);
  shares_ = std::ranges::any_of(branches, &data::Branch::shared);
  std::vector<std::int32_t> path;
  for (const data::Branch& branch : branches) {
    const data::Example& sequence = branch.sequence;
    std::optional<std::uint64_t> key;
    if (step_key) key = ops::derive(*step_key, sequence.index);
    if (key && sequence.labels.front() == data::kSecondSide) key = ops::derive(*key, "second side");
    const Ids tokens = sequence.target().ids.first(sequence.decoder_size());
    path.resize(branch.shared);
    for (auto row = static_cast<std::int32_t>(own_.ids.size()); path.size() < tokens.size(); ++row)
      path.push_back(row);
    if (branch.shared < std::ssize(tokens)) {
      own_.add(tokens.subspan(branch.shared), branch.shared, key);
      images_.add(tokens, branch.shared, std::ssize(tokens) - branch.shared,
                  [&](std::int64_t place) { return path[place]; });
    }
    if (sequence.source_size() > 0)
      see_source(std::ssize(tokens), sequence.ids.first(sequence.source_size()), key);

    if (shares_) {
      repeats_.resize(own_.ids.size());
      for (const std::int32_t row : path) ++repeats_[row];
    }
    if (model.decoder().text_input().token_types) {
      const auto second = std::ranges::find(sequence.labels, data::kSecondText);
      token_types_.insert(token_types_.end(), second - sequence.labels.begin(), 0);
      token_types_.resize(own_.ids.size(), 1);
    }
    model.gives_scores ? add_pooled(branch, path, *model.score_head) : add_labels(branch, path);
  }
}

void BatchBuilder::add_labels(const data::Branch& branch, Ids path) {
  const Ids labels = branch.sequence.target().labels;
  for (std::size_t i = 1; i < labels.size(); ++i) {
    if (labels[i] < 0) continue;
    const auto next = static_cast<std::int32_t>(labels_.size());
    const std::int32_t output =
        shares_ ? outputs_.try_emplace({path[i - 1], labels[i]}, next).first->second : next;
    if (output == next) {
      output_rows_.push_back(path[i - 1]);
      labels_.push_back(labels[i]);
      label_repeats_.push_back(0);
    }
    ++label_repeats_[output];
    use_output(branch, output);
  }
}

void BatchBuilder::add_pooled(const data::Branch& branch, Ids path, const arch::ScoreHead& head) {
  using enum arch::ScoreHead::Pooling;
  std::size_t last = path.size() - 1;
  while (last > 0 && branch.sequence.ids[last] == head.pad_token) --last;
  for (const std::int32_t row :
       head.pooling == kMean ? path : path.subspan(head.pooling == kLast ? last : 0, 1)) {
    use_output(branch, static_cast<std::int32_t>(output_rows_.size()));
    output_rows_.push_back(row);
  }
}

void BatchBuilder::use_output(const data::Branch& branch, std::int32_t output) {
  used_outputs_.push_back(output);
  const auto user = static_cast<std::int32_t>(branch.number);
  earlier_uses_.push_back(!users_.empty() && users_.back() == user ? earlier_uses_.back() + 1 : 0);
  users_.push_back(user);
}

void BatchBuilder::add_continuation(Ids ids, std::int64_t first_position, bool has_output,
                                    Ids start, Ids pages) {
  own_.add(ids, first_position, {});
  images_.add(start, first_position, std::ssize(ids), [&](std::int64_t place) {
    return static_cast<std::int32_t>(pages[place / ops::kPageTokens] * ops::kPageTokens +
                                     place % ops::kPageTokens);
  });
  if (has_output) output_rows_.push_back(own_.bounds.back() - 1);
}

void BatchBuilder::see_source(std::int64_t queries, Ids source,
                              std::optional<std::uint64_t> dropout_key) {
  sources_.add(source, 0, dropout_key);
  across_.query_lengths.push_back(queries);
  across_.key_lengths.push_back(std::ssize(source));
}

LabelledBatch BatchBuilder::build(const Engine& engine) const {
  // What is looked up for an image's token is replaced, except among the inputs for each layer.
  const arch::Embedding& table = engine.model.architecture().decoder().text_input().tokens;
  const std::int64_t padding = table.padding_index.value_or(0);
  const std::vector<std::int32_t> ids = data::without_images(
      own_.ids, static_cast<std::int32_t>(padding >= 0 && padding < table.rows ? padding : 0));
  const ops::Tensors sent = ops::send_together(
      {ids, own_.positions, own_.bounds, own_.token_keys, sources_.ids, sources_.positions,
       sources_.bounds, sources_.token_keys, output_rows_, earlier_uses_, labels_, label_repeats_,
       used_outputs_, users_, repeats_, token_types_},
      engine.model.device());
  const auto batch_of = [](const Row& row, std::span<const at::Tensor> tensors) {
    models::Batch batch{.ids = tensors[0],
                        .positions = tensors[1],
                        .sequences = row.sequences,
                        .token_keys = row.token_keys.empty() ? at::Tensor() : tensors[3]};
    batch.sequences.query_bounds = batch.sequences.key_bounds = tensors[2];
    return batch;
  };
  models::Batch batch = batch_of(own_, sent);
  if (shares_) {
    batch.sequences.share_prefixes(engine.model.device());
    batch.repeats = sent[14];
  }
  if (!token_types_.empty()) batch.token_types = sent[15];
  batch.output_rows = sent[8];
  images_.fill(batch, engine);
  batch.across = across_;
  if (!sources_.ids.empty()) {
    batch.source = std::make_shared<models::Batch>(batch_of(sources_, std::span(sent).subspan(4)));
    batch.across.query_bounds = batch.sequences.query_bounds;
    batch.across.key_bounds = batch.source->sequences.key_bounds;
  }
  return {batch,    sent[10], used_outputs_.size() > output_rows_.size() ? sent[11] : at::Tensor(),
          sent[12], sent[13], sent[9]};
}

}  // namespace hone::train
