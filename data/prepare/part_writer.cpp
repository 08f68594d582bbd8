#include "data/prepare/part_writer.h"

#include <algorithm>
#include <set>

namespace hone::data {
namespace {

constexpr int kMostListed = 20;

void note(DataReport::Rows* rows, std::int64_t place) {
  rows->set_count(rows->count() + 1);
  if (rows->places_size() < kMostListed) rows->add_places(place);
}

DataReport::Lengths percentiles(const std::map<std::int64_t, std::int64_t>& rows_by_length,
                                std::int64_t rows) {
  const auto at = [&](std::int64_t percent) {
    std::int64_t passed = 0;
    for (const auto& [length, count] : rows_by_length) {
      passed += count;
      if (100 * passed >= percent * rows) return length;
    }
    return std::int64_t{0};
  };
  DataReport::Lengths lengths;
  lengths.set_min(at(0));
  lengths.set_p50(at(50));
  lengths.set_p90(at(90));
  lengths.set_p99(at(99));
  lengths.set_max(at(100));
  return lengths;
}

}  // namespace

PartWriter::PartWriter(const spec::DataPart& part, const v1::Job& job, std::int64_t max_length,
                       const fs::path& file, const PartWriter* training)
    : part_(part),
      method_(spec::method_of(job.spec())),
      max_length_(max_length),
      keeps_end_(job.spec().truncation_mode() == "keep_end"),
      strategy_(job.spec().packing_strategy()),
      training_(training),
      writer_(file),
      references_file_(references_path(file.parent_path(), part.key)) {
  report_.set_key(part.key);
  // So that a count of 0 shows in JSON.
  const auto& type = *DataReport::Part::descriptor();
  for (int index = 0; index < type.field_count(); ++index) {
    if (type.field(index)->message_type() == DataReport::Rows::descriptor()) {
      DataReport::Part::GetReflection()->MutableMessage(&report_, type.field(index));
    }
  }
  // The first edition accepted `bfd`, and packed as ever.
  const bool is_first_edition = job.summary().defaults_edition() == 0;
  if (is_first_edition && strategy_ == "bfd") strategy_.clear();
  if (part.packed)
    packer_.emplace(
        max_length,
        is_first_edition && strategy_.empty() ? Packer::Order::kOfRows : Packer::Order::kBestFit,
        std::bind_front(&PartWriter::write, this));
}

bool PartWriter::is_full() const {
  return part_.max_rows > 0 && (packer_ ? report_.examples() : report_.rows()) >= part_.max_rows;
}

void PartWriter::add(std::int64_t place, EncodedRow row, bool is_repeat) {
  if (is_full()) return;
  count(row);
  if (!is_repeat) note_oddities(place, row);
  for (std::size_t at = 0; at < row.values.size(); ++at) row.examples[at].values = row.values[at];
  if (row.reference && part_.key != spec::kTrainKey)
    references_[std::to_string(place)] = *row.reference;
  if (const auto& known = row.for_rewards)
    references_[std::to_string(place)] = Json::array({known->fields, known->asked}).dump();
  if (row.is_unlabelled || row.label) {
    for (const TokenizedRow& side : row.examples) count_images(side, row.images);
    if (row.is_pair) row.examples.front().add_second_side(row.examples.back());
    write(place, row.examples.front());
  } else if (row.is_pair) {
    cut_and_write_pair(place, row);
  } else if (!pack_uncut(place, row)) {
    cut_and_write(place, row);
  }
}

bool PartWriter::pack_uncut(std::int64_t place, const EncodedRow& row) {
  const bool is_text = row.shape->kind == Shape::Kind::kText;
  const bool wraps = strategy_ == "wrapped" || (strategy_.empty() && is_text) || row.is_fragment;
  if (!packer_ || !row.images.empty() || (!wraps && strategy_ != "bfd_split")) return false;
  for (const TokenizedRow& example : row.examples) {
    wraps ? packer_->add_wrapped(place, example.ids, is_text ? example.ids : example.labels)
          : packer_->add_whole(place, example);
  }
  if (strategy_ == "wrapped" && report_.rows() % Packer::kWindow == 0) packer_->flush();
  return true;
}

void PartWriter::count(const EncodedRow& row) {
  report_.set_rows(report_.rows() + 1);
  ++(*report_.mutable_shapes())[row.shape->name];
  for (const std::string& field : row.unused_fields) {
    const auto& listed = report_.unused_fields();
    if (listed.size() < kMostListed && std::count(listed.begin(), listed.end(), field) == 0)
      report_.add_unused_fields(field);
  }
  if (row.calls_tools) report_.set_rows_with_calls(report_.rows_with_calls() + 1);
  std::int64_t length = 0;
  for (const TokenizedRow& example : row.examples)
    length = std::max(length, std::ssize(example.ids));
  ++rows_by_length_[length];
}

void PartWriter::note_oddities(std::int64_t place, const EncodedRow& row) {
  if (row.examples.size() > 1 && !row.is_pair && method_ != spec::Method::kKto)
    note(report_.mutable_split(), place);
  if (row.has_empty_answer) note(report_.mutable_empty_answers(), place);
  if (row.has_empty_prompt) note(report_.mutable_empty_prompts(), place);
  if (row.has_unknown_characters) note(report_.mutable_unknown_characters(), place);
  if (row.lost_reasoning) note(report_.mutable_lost_reasoning(), place);
  if (row.is_cut) note(report_.mutable_cut(), place);
  if (row.source_is_cut) note(report_.mutable_cut_sources(), place);
  if (row.lost_tools) note(report_.mutable_lost_tools(), place);

  std::uint64_t hash = 0;
  for (const TokenizedRow& example : row.examples)
    hash = 31 * hash + std::hash<std::string_view>()(bytes_of(std::span(example.ids)));
  if (method_ == spec::Method::kKto) hash += row.values.front().front() > 0 ? 1 : 0;
  if (!row.is_fragment && !seen_.emplace(hash, place).second)
    note(report_.mutable_duplicates(), place);
}

void PartWriter::cut_and_write(std::int64_t place, EncodedRow& row) {
  std::int64_t whole = 0;
  std::int64_t kept = 0;
  const bool were_equal = row.examples.front().ids == row.examples.back().ids;
  for (TokenizedRow& example : row.examples) {
    whole += count_learnt(example.labels);
    cut(example, row);
    const std::int64_t learnt = count_learnt(example.labels);
    kept += learnt;
    if (learnt == 0) continue;
    count_images(example, row.images);
    if (method_ == spec::Method::kKto) count_label(example.values.front() > 0 ? "true" : "false");
    packer_ ? packer_->add_whole(place, example) : write(place, example);
  }
  if (method_ == spec::Method::kKto && row.examples.size() == 2 && kept > 0)
    note_if_equal(place, row, were_equal);
  if (kept < whole || kept == 0)
    note(kept == 0 ? report_.mutable_dropped() : report_.mutable_cut(), place);
}

void PartWriter::note_if_equal(std::int64_t place, const EncodedRow& pair, bool were_equal) {
  if (pair.examples.front().ids == pair.examples.back().ids)
    note(were_equal ? report_.mutable_equal_answers() : report_.mutable_equal_once_cut(), place);
}

void PartWriter::cut(TokenizedRow& example, const EncodedRow& row) const {
  const std::int64_t excess = std::ssize(example.ids) - row.max_length.value_or(max_length_);
  if (excess <= 0) return;
  for (std::vector<std::int32_t>* values : {&example.ids, &example.labels}) {
    const auto first = keeps_end_ ? values->begin() : values->end() - excess;
    values->erase(first, first + excess);
  }
  // Nothing is left to predict the first from.
  if (keeps_end_) example.labels.front() = kNoLabel;
}

// As in TRL, a reward model's pair is never cut.
void PartWriter::cut_and_write_pair(std::int64_t place, EncodedRow& row) {
  TokenizedRow& chosen = row.examples.front();
  TokenizedRow& rejected = row.examples.back();
  const bool were_equal = chosen.ids == rejected.ids;
  const bool is_long = std::max(std::ssize(chosen.ids), std::ssize(rejected.ids)) >
                       row.max_length.value_or(max_length_);
  cut(chosen, row);
  cut(rejected, row);
  if (method_ == spec::Method::kReward
          ? is_long
          : count_learnt(chosen.labels) == 0 || count_learnt(rejected.labels) == 0)
    return note(report_.mutable_dropped(), place);
  if (is_long) note(report_.mutable_cut(), place);
  note_if_equal(place, row, were_equal);
  for (const TokenizedRow& side : row.examples) count_images(side, row.images);
  chosen.add_second_side(rejected);
  write(place, chosen);
}

// An example has the first of its row's images, each whole.
void PartWriter::count_images(const TokenizedRow& example, const std::vector<RowImage>& images) {
  const std::int64_t tokens = std::ranges::count_if(example.ids, is_image_id);
  double tiles = 0;
  for (std::int64_t left = tokens; const RowImage& image : images) {
    left -= image.layout.tokens;
    if (left < 0) break;
    tiles += static_cast<double>(image.layout.nominal_tiles());
    report_.set_images(report_.images() + 1);
  }
  report_.set_image_tokens(report_.image_tokens() + tokens);
  report_.set_tiles_per_token(std::max(report_.tiles_per_token(), tiles / std::ssize(example.ids)));
}

void PartWriter::write(std::int64_t place, const TokenizedRow& example) {
  if (packer_ && is_full()) return;
  writer_.add(place, example);
  report_.set_examples(report_.examples() + 1);
  report_.set_tokens(report_.tokens() + std::ssize(example.ids));
  report_.set_learnt_tokens(report_.learnt_tokens() + count_learnt(example.labels));
  report_.set_longest_example(std::max(report_.longest_example(), std::ssize(example.ids)));
  const Example view{0, example.ids, example.labels};
  if (view.source_size() == 0) return;
  report_.set_longest_source(std::max(report_.longest_source(), view.source_size()));
  report_.set_longest_target(std::max(report_.longest_target(), view.decoder_size()));
}

DataReport::Part PartWriter::finish() {
  if (packer_) packer_->flush();
  report_.set_tokens_sha256(writer_.finish());
  if (!references_.empty()) {
    const std::string text = references_.dump();
    write_file(references_file_, text);
    report_.set_references_sha256(sha256(text));
  }
  *report_.mutable_lengths() = percentiles(rows_by_length_, report_.rows());
  std::set<std::int64_t> shared;
  for (const auto& [hash, place] : seen_) {
    if (training_ && training_->seen_.contains(hash)) shared.insert(place);
  }
  for (const std::int64_t place : shared) note(report_.mutable_overlap(), place);
  return report_;
}

}  // namespace hone::data
