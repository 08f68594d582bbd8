#include "data/prepare/part_reader.h"

#include "common/base/progress.h"
#include "data/prepare/ordered_pool.h"

namespace hone::data {
namespace {

constexpr std::size_t kBatchBytes = 64 << 10;
// One thread reads and writes for the others, and cannot serve more.
constexpr int kMostThreads = 16;

struct NumberedRecord {
  std::int64_t number;
  std::string text;
};

// A fault that every row would share passes through.
std::vector<PartReader::Outcome> encode_all(const RowFile& file,
                                            const std::vector<NumberedRecord>& records,
                                            const std::function<EncodedRow(Row)>& encode) {
  std::vector<PartReader::Outcome> outcomes;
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

}  // namespace

PartReader::PartReader(const Task& task, const spec::DataPart& part, const RowForm& form,
                       const Fetch& fetch, bool needs_counts)
    : task_(task),
      part_(part),
      form_(form),
      fetch_(fetch),
      draws_(plan_draws(part, needs_counts, std::bind_front(&PartReader::count, this))) {}

// It stops at the slice's end, where that is known without the count.
std::int64_t PartReader::count(int source, int slice) const {
  const spec::Slice& bounds = part_.sources[source].slices[slice];
  const std::int64_t enough = bounds.needs_count() ? INT64_MAX : bounds.range_in(INT64_MAX).second;
  std::int64_t rows = 0;
  std::int64_t place = 0;
  Reading reading;
  read_slice(
      source, slice, [](const auto&...) { return EncodedRow(); },
      [&](const auto&, const auto&) { return ++rows < enough; }, reading, place);
  if (rows == 0 && !reading.faults.empty()) refuse("{}", reading.faults.front());
  return rows;
}

PartReader::Reading PartReader::read(const Encode& encode, const Use& use) const {
  Reading reading;
  std::int64_t place = 0;
  bool goes_on = true;
  for (int source = 0; source < std::ssize(draws_); ++source) {
    const Draw& draw = draws_[source];
    std::int64_t taken = 0;
    for (int slice = 0; slice < std::ssize(draw.ranges) && goes_on; ++slice) {
      const std::pair range = draw.ranges[slice];
      if (range.first == range.second || taken == draw.distinct()) continue;
      std::int64_t passed = 0;
      const Use use_within = [&](const DataReport::File& file, Outcome& outcome) {
        if (passed++ < range.first) return true;
        outcome.source = source;
        outcome.copies = draw.copies_of(taken++);
        goes_on = use(file, outcome);
        return goes_on && passed < range.second && taken < draw.distinct();
      };
      read_slice(source, slice, encode, use_within, reading, place);
    }
  }
  return reading;
}

void PartReader::read_slice(int source, int slice, const Encode& encode, const Use& use,
                            Reading& reading, std::int64_t& place) const {
  bool goes_on = true;
  for (const Task::DataFile& stored : task_.data_files()) {
    if (stored.key() != part_.key || stored.source() != source || stored.slice() != slice ||
        !goes_on)
      continue;
    DataReport::File& file = *reading.files.Add();
    file.set_name(stored.name());
    if (stored.on_demand()) fetch_(stored);
    file.set_sha256(stored.on_demand() ? sha256_of_file(stored.path()) : stored.sha256());
    file.set_offset(place);
    try {
      const RowFile rows(stored.path(), stored.name(), task_.job().spec(), form_,
                         part_.sources[source].columns);
      file.set_unit(rows.unit());
      reading.has_running_text |= rows.is_running_text();
      read_file(rows, std::bind_front(encode, file, std::cref(rows)), [&](Outcome& outcome) {
        place = file.offset() + outcome.number;
        return goes_on = use(file, outcome);
      });
    } catch (const Error& error) {
      if (error.code() != Code::kInvalidArgument) throw;
      reading.faults.emplace_back(to_error(error).what());
    }
  }
}

void PartReader::read_file(const RowFile& file, const std::function<EncodedRow(Row)>& encode,
                           const std::function<bool(Outcome&)>& use) const {
  bool goes_on = true;
  OrderedPool<std::vector<Outcome>> pool(std::clamp(task_.threads(), 1, kMostThreads),
                                         [&](std::vector<Outcome> outcomes) {
                                           for (Outcome& outcome : outcomes)
                                             goes_on = goes_on && use(outcome);
                                         });
  std::vector<NumberedRecord> batch;
  std::size_t bytes = 0;
  const auto send = [&] {
    pool.add([&, records = std::exchange(batch, {})] { return encode_all(file, records, encode); });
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

}  // namespace hone::data
