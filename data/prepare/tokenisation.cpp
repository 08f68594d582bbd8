#include "data/prepare/tokenisation.h"

#include <cmath>
#include <random>
#include <set>

#include "common/base/progress.h"
#include "data/files/row_file.h"
#include "data/prepare/ordered_pool.h"
#include "data/prepare/part_writer.h"
#include "data/rewards/graders.h"

namespace hone::data {
namespace {

using DataFile = internal::Task::DataFile;

constexpr std::size_t kBatchBytes = 64 << 10;
// One thread reads and writes for the others, and cannot serve more.
constexpr int kMostThreads = 16;

// Chooses a share of a known number of rows as they pass, each set of that size being equally
// likely.
class HoldOut {
 public:
  HoldOut(std::int64_t rows, double percentage, std::uint64_t seed)
      : left_(rows),
        wanted_(std::min<std::int64_t>(
            rows - 1, std::max(1.0, std::round(static_cast<double>(rows) * percentage / 100)))),
        random_(seed) {}

  bool takes_next() {
    const bool takes = wanted_ > 0 && std::cmp_less(random_() % left_, wanted_);
    --left_;
    if (takes) --wanted_;
    return takes;
  }

 private:
  std::int64_t left_;
  std::int64_t wanted_;
  std::mt19937_64 random_;
};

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
  Tokenisation(const internal::Task& task, const RowTokenizer& encoder, ImagePlacer* images,
               std::int64_t max_length, const Fetch& fetch)
      : task_(task),
        spec_(task.job().spec()),
        row_tokenizer_(encoder),
        images_(images),
        fetch_(fetch) {
    report_.set_max_length(max_length);
  }

  DataReport run(const std::optional<arch::ScoreHead>& head) {
    const std::vector<spec::DataPart> parts = spec::data_parts(spec_);
    if (spec::method_of(spec_) == spec::Method::kClassify) find_classes(parts, *head);
    for (const spec::DataPart& part : parts) {
      const auto training = writers_.find(spec::kTrainKey);
      writers_.try_emplace(part.key, part, spec::method_of(spec_), report_.max_length(),
                           tokens_path(task_.output_dir(), part.key),
                           training == writers_.end() ? nullptr : &training->second);
    }
    for (const spec::DataPart& part : parts) {
      const bool is_held_out = part.source == spec::DataPart::Source::kHeldOut;
      const Files files = is_held_out ? report_.parts(0).files() : write_part(part.key);
      DataReport::Part& counts = *report_.add_parts() = writers_.at(part.key).finish();
      *counts.mutable_files() = files;
      const bool is_list = part.source == spec::DataPart::Source::kFiles &&
                           part.name.find('\n') != std::string::npos;
      const bool is_split = part.source == spec::DataPart::Source::kDataset &&
                            std::ranges::count(task_.data_files(), part.key, &DataFile::key) == 1;
      counts.set_name(is_split ? files[0].name() : is_list ? part.key : part.name);
    }
    if (const auto chosen = row_tokenizer_.chosen_end_token()) end_tokens_.insert(*chosen);
    report_.mutable_end_tokens()->Add(end_tokens_.begin(), end_tokens_.end());
    report_.mutable_call_end_tokens()->Add(call_end_tokens_.begin(), call_end_tokens_.end());
    add_notices();
    return report_;
  }

 private:
  using Files = google::protobuf::RepeatedPtrField<DataReport::File>;
  struct Record {
    std::int64_t number;
    std::string text;
  };
  struct Outcome {
    std::int64_t number;
    EncodedRow row;
    // Empty for a good row.
    std::string fault;
  };
  using Encode = std::function<EncodedRow(const DataReport::File&, const RowFile&, Row)>;
  // Says whether to go on.
  using Use = std::function<bool(const DataReport::File&, Outcome&)>;

  void find_classes(const std::vector<spec::DataPart>& parts, const arch::ScoreHead& head) {
    const Encode read_label = [&](const auto&, const auto&, const Row& row) {
      return row_tokenizer_.label(row);
    };
    for (const spec::DataPart& part : parts) {
      read_part(part.key, read_label, [&](const auto&, const Outcome& outcome) {
        if (outcome.fault.empty()) classes_.see(*outcome.row.label);
        return true;
      });
    }
    // The second reading meets them again.
    report_.clear_bad_files();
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

  void check_unlabelled(const EncodedRow& row) const {
    for (const TokenizedRow& side : row.examples)
      check_room(side, row_tokenizer_.form().reading(), report_.max_length());
    for (const Grader& grader : graders_) grader.grade({row.for_rewards->fields, ""});
    if (spec::needs_scorer(spec_) &&
        std::ssize(row.for_rewards->fields.dump()) > limits::kScoredRowBytes)
      refuse("a row for a scorer may have {}", format_bytes(limits::kScoredRowBytes));
  }

  Files write_part(const std::string& key) {
    PartWriter& own = writers_.at(key);
    std::optional<HoldOut> hold_out;
    if (key == spec::kTrainKey && spec_.validation_split_percentage() > 0) {
      hold_out.emplace(count_rows(key), spec_.validation_split_percentage(),
                       spec::data_seed(spec_));
    }
    PartWriter& held = hold_out ? writers_.at(spec::kValidationKey) : own;
    const Encode encode = [&](const DataReport::File& file, const RowFile& rows, Row row) {
      std::shared_ptr<EncodedRow> if_held_out;
      if (hold_out && spec_.has_val_max_target_length())
        if_held_out = std::make_shared<EncodedRow>(row_tokenizer_.encode(row, false, true));
      EncodedRow encoded =
          row_tokenizer_.encode(std::move(row), rows.is_running_text(), key != spec::kTrainKey);
      encoded.if_held_out = std::move(if_held_out);
      if (images_) images_->expand(encoded, file.sha256());
      if (encoded.is_unlabelled) check_unlabelled(encoded);
      return encoded;
    };
    return read_part(key, encode, [&](const DataReport::File& file, Outcome& outcome) {
      PartWriter& writer = hold_out && hold_out->takes_next() ? held : own;
      if (outcome.fault.empty()) {
        bad_rows_.end_run();
        if (&writer != &own && outcome.row.if_held_out)
          outcome.row = EncodedRow(*outcome.row.if_held_out);
        if (outcome.row.end_token) end_tokens_.insert(*outcome.row.end_token);
        if (outcome.row.call_end_token) call_end_tokens_.insert(*outcome.row.call_end_token);
        used_template_ |= outcome.row.used_template;
        if (images_ && !writer.is_full()) images_->pack(outcome.row);
        if (outcome.row.label) give_values(outcome.row, writer);
        writer.add(file.offset() + outcome.number, std::move(outcome.row));
      } else {
        bad_rows_.add(file, outcome.number, outcome.fault);
      }
      return !own.is_full() || !held.is_full();
    });
  }

  std::int64_t count_rows(const std::string& key) {
    std::int64_t count = 0;
    read_part(
        key, [](const auto&...) { return EncodedRow(); },
        [&](const auto&, const auto&) { return ++count > 0; });
    // The second reading meets them again.
    report_.clear_bad_files();
    return count;
  }

  Files read_part(const std::string& key, const Encode& encode, const Use& use) {
    Files files;
    std::int64_t place = 0;
    bool goes_on = true;
    for (const DataFile& source : task_.data_files()) {
      if (source.key() != key || !goes_on) continue;
      DataReport::File& file = *files.Add();
      file.set_name(source.name());
      if (source.on_demand()) fetch_(source);
      file.set_sha256(source.on_demand() ? sha256_of_file(source.path()) : source.sha256());
      file.set_offset(place);
      try {
        const RowFile rows(source.path(), source.name(), spec_, row_tokenizer_.form());
        file.set_unit(rows.unit());
        has_running_text_ |= rows.is_running_text();
        read_file(rows, std::bind_front(encode, file, std::cref(rows)), [&](Outcome& outcome) {
          place = file.offset() + outcome.number;
          return goes_on = use(file, outcome);
        });
      } catch (const Error& error) {
        if (error.code() != Code::kInvalidArgument) throw;
        report_.add_bad_files(to_error(error).what());
      }
    }
    return files;
  }

  void read_file(const RowFile& file, const std::function<EncodedRow(Row)>& encode,
                 const std::function<bool(Outcome&)>& use) const {
    bool goes_on = true;
    OrderedPool<std::vector<Outcome>> pool(std::clamp(task_.threads(), 1, kMostThreads),
                                           [&](std::vector<Outcome> outcomes) {
                                             for (Outcome& outcome : outcomes)
                                               goes_on = goes_on && use(outcome);
                                           });
    std::vector<Record> batch;
    std::size_t bytes = 0;
    const auto send = [&] {
      pool.add(
          [&, records = std::exchange(batch, {})] { return encode_all(file, records, encode); });
      bytes = 0;
    };

    const std::optional<Error> failure = file.read([&](std::int64_t number, std::string_view text) {
      batch.push_back({number, std::string(text)});
      bytes += text.size();
      if (bytes >= kBatchBytes) send();
      return goes_on;
    });
    send();
    pool.drain();
    if (failure && goes_on) throw Error(*failure);
  }

  // A fault that every row would share passes through.
  std::vector<Outcome> encode_all(const RowFile& file, const std::vector<Record>& records,
                                  const std::function<EncodedRow(Row)>& encode) const {
    std::vector<Outcome> outcomes;
    for (const auto& [number, text] : records) {
      note_progress();
      try {
        if (std::optional<Row> row = file.row(number, text))
          outcomes.push_back({number, encode(std::move(*row))});
      } catch (const Error& error) {
        if (error.code() != Code::kInvalidArgument) throw;
        outcomes.push_back({number, {}, to_error(error).what()});
      }
    }
    return outcomes;
  }

  void add_notices() {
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
  ImagePlacer* images_;
  const Fetch& fetch_;
  DataReport report_;
  BadRowList bad_rows_{report_};
  std::map<std::string, PartWriter> writers_;
  Classes classes_;
  std::vector<Grader> graders_ = make_graders(spec_);
  std::set<std::int32_t> end_tokens_;
  std::set<std::int32_t> call_end_tokens_;
  bool used_template_ = false;
  bool has_running_text_ = false;
};

}  // namespace

void check_room(const TokenizedRow& row, Reading reading, std::int64_t max_length) {
  if (reading == Reading::kPrompt && std::ssize(row.ids) >= max_length)
    refuse("its {} tokens leave no room for an answer within {}", row.ids.size(), max_length);
  if (std::ssize(row.ids) > max_length)
    refuse("its {} tokens are more than the {} of max_length", row.ids.size(), max_length);
}

DataReport tokenise_rows(const internal::Task& task, const RowTokenizer& encoder,
                         ImagePlacer* images, const std::optional<arch::ScoreHead>& head,
                         std::int64_t max_length, const Fetch& fetch) {
  return Tokenisation(task, encoder, images, max_length, fetch).run(head);
}

}  // namespace hone::data
