#include "data/examples/token_file.h"

#include <algorithm>
#include <array>

#include "common/base/error.h"

namespace hone::data {
namespace {

constexpr std::string_view kMagic = "HONETOK1";

std::vector<Example> split_at(std::int32_t label, Examples examples) {
  std::vector<Example> pieces;
  for (Example rest : examples) {
    while (!rest.ids.empty()) {
      const std::size_t length =
          std::find(rest.labels.begin() + 1, rest.labels.end(), label) - rest.labels.begin();
      Example& piece = pieces.emplace_back(rest);
      piece.ids = rest.ids.first(length);
      piece.labels = rest.labels.first(length);
      rest.ids = rest.ids.subspan(length);
      rest.labels = rest.labels.subspan(length);
    }
  }
  return pieces;
}

}  // namespace

void TokenizedRow::add_second_side(const TokenizedRow& side) {
  const std::size_t start = ids.size();
  ids.insert(ids.end(), side.ids.begin(), side.ids.end());
  labels.insert(labels.end(), side.labels.begin(), side.labels.end());
  labels.at(start) = kSecondSide;
}

std::int64_t Example::source_size() const {
  const auto start = std::ranges::find(labels, kTargetStart);
  return start == labels.end() ? 0 : start - labels.begin();
}

Example Example::target() const {
  const std::int64_t source = source_size();
  return {place, ids.subspan(source), labels.subspan(source)};
}

std::int64_t Example::decoder_size() const {
  const std::int64_t source = source_size();
  return source > 0 ? size() - source - 1 : size();
}

std::pair<std::span<const std::int32_t>, std::span<const std::int32_t>>
Example::question_and_answer() const {
  if (const std::size_t source = source_size(); source > 0)
    return {ids.first(source), ids.subspan(source + 1)};
  if (count_learnt(labels) == 0) return {ids, {}};
  std::size_t end = labels.size();
  while (labels[end - 1] < 0) --end;
  std::size_t start = end;
  while (start > 1 && labels[start - 1] >= 0) --start;
  return {ids.first(start), labels.subspan(start, end - start)};
}

std::vector<Turn> Example::turns() const {
  const std::int64_t source = source_size();
  const auto is_learnt = [](std::int32_t label) { return label >= 0; };
  std::vector<Turn> found;
  for (auto end = labels.begin() + source + 1;;) {
    const auto start = std::find_if(end, labels.end(), is_learnt);
    if (start == labels.end()) return found;
    end = std::find_if_not(start, labels.end(), is_learnt);
    found.push_back({ids.first(source > 0 ? source : start - labels.begin()), {start, end}});
  }
}

std::vector<Example> examples_in(std::span<const TokenizedRow> rows) {
  std::vector<Example> examples;
  for (const TokenizedRow& row : rows)
    examples.push_back({0, row.ids, row.labels, examples.size(), row.values});
  return examples;
}

std::vector<std::int32_t> without_images(std::span<const std::int32_t> ids,
                                         std::int32_t image_token) {
  std::vector plain(ids.begin(), ids.end());
  std::ranges::replace_if(plain, is_image_id, image_token);
  return plain;
}

std::int64_t count_learnt(std::span<const std::int32_t> labels) {
  if (labels.empty()) return 0;
  return std::ranges::count_if(labels.subspan(1), [](std::int32_t label) { return label >= 0; });
}

std::vector<Example> unpack(Examples examples) {
  std::vector<Example> unpacked = split_at(kNewSequence, examples);
  for (std::size_t index = 0; Example & example : unpacked) example.index = index++;
  return unpacked;
}

std::vector<Example> sequences_of(Examples unpacked) { return split_at(kSecondSide, unpacked); }

TokenWriter::TokenWriter(const fs::path& path) : file_(File::for_writing(path)), buffer_(kMagic) {
  file_.truncate();
}

void TokenWriter::add(std::int64_t place, const TokenizedRow& example) {
  const std::array header = {static_cast<std::int32_t>(place),
                             static_cast<std::int32_t>(example.ids.size() + example.values.size())};
  const std::vector marks(example.values.size(), kGivenValue);
  buffer_ += bytes_of(std::span<const std::int32_t>(header));
  buffer_ += bytes_of(std::span(example.ids));
  buffer_ += bytes_of(std::span(example.values));
  buffer_ += bytes_of(std::span(example.labels));
  buffer_ += bytes_of(std::span(marks));
  if (buffer_.size() > 1 << 20) flush();
}

void TokenWriter::flush() {
  hash_.add(buffer_);
  file_.append(buffer_);
  buffer_.clear();
}

std::string TokenWriter::finish() {
  flush();
  return hash_.finish();
}

void for_each_example(const MappedFile& file, const std::function<bool(const Example&)>& visit) {
  std::string_view bytes = file.bytes();
  if (!bytes.starts_with(kMagic)) fail(Code::kDataLoss, "it is not a token file");
  bytes.remove_prefix(kMagic.size());
  std::span values(reinterpret_cast<const std::int32_t*>(bytes.data()), bytes.size() / 4);
  for (bool goes_on = true; goes_on && !values.empty();) {
    if (values.size() < 2 || values[1] < 0 || values[1] > std::ssize(values) / 2 - 1) {
      fail(Code::kDataLoss, "it is cut short");
    }
    const std::size_t length = values[1];
    const std::span ids = values.subspan(2, length);
    const std::span labels = values.subspan(2 + length, length);
    std::size_t tokens = length;
    while (tokens > 0 && labels[tokens - 1] == kGivenValue) --tokens;
    goes_on =
        visit({.place = values[0],
               .ids = ids.first(tokens),
               .labels = labels.first(tokens),
               .values = {reinterpret_cast<const float*>(ids.data() + tokens), length - tokens}});
    values = values.subspan(2 + 2 * length);
  }
}

TokenFile::TokenFile(const fs::path& path, std::size_t most_examples) : file_(path) {
  try {
    for_each_example(file_, [&](const Example& example) {
      examples_.push_back(example);
      return examples_.size() < most_examples;
    });
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", path.string(), error.what());
  }
}

}  // namespace hone::data
