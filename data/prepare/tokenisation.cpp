#include "data/prepare/tokenisation.h"

#include <absl/strings/str_replace.h>

#include <set>

#include "common/base/limits.h"
#include "common/base/text.h"
#include "data/prepare/part_reader.h"
#include "data/prepare/part_writer.h"
#include "data/rewards/graders.h"

namespace hone::data {
namespace {

// Lists bad rows one by one, but for a long run with one fault.
class BadRowList {
 public:
  explicit BadRowList(DataReport& report) : report_(report) {}

  void end_run() { run_.Clear(); }

  void add(const DataReport::File& file, std::int64_t number, const std::string& reason) {
    report_.set_bad_row_count(report_.bad_row_count() + 1);
    DataReport::BadRows row;
    row.set_file(file.name());
    row.set_unit(file.unit());
    row.set_first(number);
    row.set_reason(reason);
    auto& list = *report_.mutable_bad_rows();
    if (run_.file() != row.file() || run_.reason() != reason) {
      run_ = row;
      run_start_ = list.size();
    }
    for (DataReport::BadRows* rows : {&row, &run_}) {
      rows->set_last(number);
      rows->set_count(rows->count() + 1);
    }
    const bool is_long = run_.count() > kLongestRun;
    if (is_long) list.DeleteSubrange(run_start_, list.size() - run_start_);
    if (list.size() < kMostEntries) *list.Add() = is_long ? run_ : row;
  }

 private:
  static constexpr int kLongestRun = 100;
  static constexpr int kMostEntries = 10'000;

  DataReport& report_;
  DataReport::BadRows run_;
  int run_start_ = 0;
};

class Tokenisation {
 public:
  Tokenisation(const internal::Task& task, const RowTokenizer& encoder, ImagePackWriter& images,
               std::int64_t max_length, const Fetch& fetch)
      : task_(task),
        spec_(task.job().spec()),
        row_tokenizer_(encoder),
        images_(images),
        fetch_(fetch) {
    report_.set_max_length(max_length);
  }

  DataReport run(const std::optional<arch::ScoreHead>& head) {
    for (const spec::DataPart& part : parts_) {
      const auto training = writers_.find(spec::kTrainKey);
      writers_.try_emplace(part.key, part, task_.job(), report_.max_length(),
                           tokens_path(task_.output_dir(), part.key),
                           training == writers_.end() ? nullptr : &training->second);
      readers_.try_emplace(part.key, task_, part, row_tokenizer_.form(), fetch_,
                           holds_out_of(part));
    }
    if (spec::method_of(spec_) == spec::Method::kClassify) find_classes(*head);
    for (const spec::DataPart& part : parts_) add_part(part);
    if (const auto chosen = row_tokenizer_.chosen_end_token()) end_tokens_.insert(*chosen);
    report_.mutable_end_tokens()->Add(end_tokens_.begin(), end_tokens_.end());
    report_.mutable_call_end_tokens()->Add(call_end_tokens_.begin(), call_end_tokens_.end());
    add_notices();
    return report_;
  }

 private:
  using Outcome = PartReader::Outcome;
  using Encode = PartReader::Encode;

  bool holds_out_of(const spec::DataPart& part) const {
    return part.key == spec::kTrainKey && spec::holds_out(spec_);
  }

  void add_part(const spec::DataPart& part) {
    std::vector<std::int64_t> taken(part.sources.size());
    const PartReader::Reading reading = write_part(part, taken);
    for (const std::string& fault : reading.faults) report_.add_bad_files(fault);
    has_running_text_ |= reading.has_running_text;
    DataReport::Part& counts = *report_.add_parts() = writers_.at(part.key).finish();
    *counts.mutable_files() = part.sources.empty() ? report_.parts(0).files() : reading.files;
    const bool is_split =
        part.sources.size() == 1 && !part.sources.front().is_files && reading.files.size() == 1 &&
        std::ranges::count(task_.data_files(), part.key, &Task::DataFile::key) == 1;
    const bool is_list = part.name.find('\n') != std::string::npos;
    counts.set_name(is_split ? reading.files[0].name() : is_list ? part.key : part.name);
    for (std::size_t index = 0; taken.size() > 1 && index < taken.size(); ++index) {
      DataReport::Share& share = *counts.add_shares();
      share.set_name(absl::StrReplaceAll(part.sources[index].path, {{"\n", ", "}}));
      share.set_rows(readers_.at(part.key).draws()[index].rows);
      share.set_taken(taken[index]);
    }
  }

  void find_classes(const arch::ScoreHead& head) {
    const Encode read_label = [&](const auto&, const auto&, const Row& row) {
      return row_tokenizer_.label(row);
    };
    for (const spec::DataPart& part : parts_) {
      readers_.at(part.key).read(read_label, [&](const auto&, const Outcome& outcome) {
        if (outcome.fault.empty()) classes_.see(*outcome.row.label);
        return true;
      });
    }
    for (const std::string& notice : classes_.settle(spec_, head)) report_.add_notices(notice);
    report_.set_problem_type(arch::kProblemTypes.at(static_cast<int>(classes_.problem())));
    report_.mutable_classes()->Add(classes_.names().begin(), classes_.names().end());
  }

  void give_values(EncodedRow& row, PartWriter& writer) const {
    row.values = {classes_.values_of(*row.label)};
    if (classes_.problem() == Classes::Problem::kRegression || writer.is_full()) return;
    for (const float number : row.values.front())
      writer.count_label(classes_.names()[static_cast<std::size_t>(number)]);
  }

  void write_row(std::int64_t place, EncodedRow row, std::int64_t copies,
                 PartWriter& writer) const {
    for (std::int64_t left = copies - 1; left >= 0; --left) {
      EncodedRow copy = left > 0 ? row : std::exchange(row, {});
      if (copy.label) give_values(copy, writer);
      writer.add(place, std::move(copy), /*is_repeat=*/left > 0);
    }
  }

  void check_unlabelled(const EncodedRow& row) const {
    for (const TokenizedRow& side : row.examples)
      check_room(side, row_tokenizer_.form().reading(), report_.max_length());
    for (const Grader& grader : graders_) grader.grade({row.for_rewards->fields, ""});
    if (spec::needs_scorer(spec_) &&
        std::ssize(row.for_rewards->fields.dump()) > limits::kScoredRowBytes)
      refuse("a row for a scorer may have {}", format_bytes(limits::kScoredRowBytes));
  }

  // `taken` gets the rows of each source. A row that is held out is so once, and never repeated.
  PartReader::Reading write_part(const spec::DataPart& part, std::vector<std::int64_t>& taken) {
    const std::string& key = part.key;
    const PartReader& reader = readers_.at(key);
    PartWriter& own = writers_.at(key);
    std::optional<HoldOut> hold_out;
    if (holds_out_of(part)) {
      std::int64_t rows = 0;
      for (const Draw& draw : reader.draws()) rows += draw.distinct();
      hold_out.emplace(rows, spec_);
    }
    PartWriter& held = hold_out ? writers_.at(spec::kValidationKey) : own;
    const Encode encode = [&](const DataReport::File& file, const RowFile& rows, Row row) {
      row.file_sha256 = file.sha256();
      std::shared_ptr<EncodedRow> if_held_out;
      if (hold_out && spec_.has_val_max_target_length())
        if_held_out = std::make_shared<EncodedRow>(row_tokenizer_.encode(row, false, true));
      EncodedRow encoded =
          row_tokenizer_.encode(std::move(row), rows.is_running_text(), key != spec::kTrainKey);
      encoded.if_held_out = std::move(if_held_out);
      if (encoded.is_unlabelled) check_unlabelled(encoded);
      return encoded;
    };
    return reader.read(encode, [&](const DataReport::File& file, Outcome& outcome) {
      PartWriter& writer = hold_out && hold_out->takes_next() ? held : own;
      if (outcome.fault.empty()) {
        bad_rows_.end_run();
        if (&writer != &own && outcome.row.if_held_out)
          outcome.row = EncodedRow(*outcome.row.if_held_out);
        if (outcome.row.end_token) end_tokens_.insert(*outcome.row.end_token);
        if (outcome.row.call_end_token) call_end_tokens_.insert(*outcome.row.call_end_token);
        if (outcome.row.has_stray_mark && stray_marks_++ == 0)
          first_stray_mark_ = fmt::format("{}, {} {}", file.name(), file.unit(), outcome.number);
        used_template_ |= outcome.row.used_template;
        if (!writer.is_full()) pack_images(outcome.row, images_);
        const std::int64_t before = own.rows();
        write_row(file.offset() + outcome.number, std::move(outcome.row),
                  &writer == &own ? outcome.copies : 1, writer);
        taken[outcome.source] += own.rows() - before;
      } else {
        bad_rows_.add(file, outcome.number, outcome.fault);
      }
      return !own.is_full() || !held.is_full();
    });
  }

  void add_notices() {
    if (stray_marks_ > 0 && !images_.is_empty())
      report_.add_notices(fmt::format("{} is read as text in {} without an image; the first is {}",
                                      kImageMark, counted(stray_marks_, "row"), first_stray_mark_));
    for (const std::string& notice : row_tokenizer_.form().notices()) report_.add_notices(notice);
    if (spec_.has_chat_template_kwargs() && !used_template_) {
      report_.add_notices(kIdleTemplateKeys);
    }
    if (spec_.keep_linebreaks() && !has_running_text_)
      report_.add_notices("keep_linebreaks has no effect: no .txt file is read");
  }

  const internal::Task& task_;
  const v1::JobSpec& spec_;
  const RowTokenizer& row_tokenizer_;
  ImagePackWriter& images_;
  const Fetch& fetch_;
  DataReport report_;
  BadRowList bad_rows_{report_};
  std::vector<spec::DataPart> parts_ = spec::data_parts(spec_);
  std::map<std::string, PartReader> readers_;
  std::map<std::string, PartWriter> writers_;
  Classes classes_;
  std::vector<Grader> graders_ = make_graders(spec_);
  std::set<std::int32_t> end_tokens_;
  std::set<std::int32_t> call_end_tokens_;
  bool used_template_ = false;
  bool has_running_text_ = false;
  std::int64_t stray_marks_ = 0;
  std::string first_stray_mark_;
};

}  // namespace

void pack_images(EncodedRow& row, ImagePackWriter& pack) {
  renumber_images(row.examples, row.images, [&](const RowImage& image) {
    return pack.add({image.bytes(), image.layout.image}, image.sha256);
  });
}

void check_room(const TokenizedRow& row, Reading reading, std::int64_t max_length) {
  if (reading == Reading::kPrompt && std::ssize(row.ids) >= max_length)
    refuse("its {} tokens leave no room for an answer within {}", row.ids.size(), max_length);
  if (std::ssize(row.ids) > max_length)
    refuse("its {} tokens are more than the {} of max_length", row.ids.size(), max_length);
}

DataReport tokenise_rows(const internal::Task& task, const RowTokenizer& encoder,
                         ImagePackWriter& images, const std::optional<arch::ScoreHead>& head,
                         std::int64_t max_length, const Fetch& fetch) {
  return Tokenisation(task, encoder, images, max_length, fetch).run(head);
}

}  // namespace hone::data
