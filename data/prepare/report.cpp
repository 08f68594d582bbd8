#include "data/prepare/report.h"

#include <fmt/ranges.h>

#include <map>
#include <optional>
#include <regex>

#include "common/base/proto_json.h"
#include "common/base/text.h"
#include "common/spec/data_parts.h"

namespace hone::data {
namespace {

// A file among the training rows that, unlike others, is named as if it were for evaluation.
std::optional<std::string> stray_split(const DataReport::Part& part) {
  static const std::regex kHeldOut("(^|[^a-z])(test|val|valid|validation|dev|eval)[^a-z]",
                                   std::regex::icase);
  std::vector<std::string> names;
  for (const DataReport::File& file : part.files()) {
    if (std::regex_search(file.name(), kHeldOut)) names.push_back(file.name());
  }
  if (part.key() != spec::kTrainKey || names.empty() || std::ssize(names) == part.files_size())
    return std::nullopt;
  return names.front();
}

constexpr std::size_t kMostLabelsShown = 20;
constexpr std::int64_t kManyRepeats = 10;

std::vector<std::string> labels_never_trained(const DataReport& report,
                                              const DataReport::Part& part) {
  const DataReport::Part& training = find_part(report, spec::kTrainKey);
  std::vector<std::string> unseen;
  for (const auto& [name, count] : part.labels()) {
    if (training.rows() > 0 && !training.labels().contains(name)) unseen.push_back(name);
  }
  std::ranges::sort(unseen);
  return unseen;
}

}  // namespace

DataReport read_report(const fs::path& prepared) {
  DataReport report;
  if (fs::exists(report_path(prepared))) read_message(report_path(prepared), report);
  return report;
}

const DataReport::Part& find_part(const DataReport& report, const std::string& key) {
  for (const DataReport::Part& part : report.parts()) {
    if (part.key() == key) return part;
  }
  return DataReport::Part::default_instance();
}

std::string describe_places(const DataReport::Part& part, const std::vector<std::int64_t>& places) {
  if (part.files().empty()) return fmt::format("lines {}", fmt::join(places, ", "));
  std::map<int, std::vector<std::int64_t>> by_file;
  for (const std::int64_t place : places) {
    int index = part.files_size() - 1;
    while (index > 0 && part.files(index).offset() >= place) --index;
    by_file[index].push_back(place - part.files(index).offset());
  }
  std::vector<std::string> lists;
  for (const auto& [index, numbers] : by_file) {
    const DataReport::File& file = part.files(index);
    lists.push_back(fmt::format("{}{}{} {}", part.files_size() > 1 ? file.name() + ", " : "",
                                file.unit(), numbers.size() > 1 ? "s" : "",
                                fmt::join(numbers, ", ")));
  }
  return fmt::to_string(fmt::join(lists, "; "));
}

std::vector<std::string> describe_bad_rows(const DataReport& report) {
  constexpr std::size_t kPlacesALine = 40;
  using Group = std::vector<const DataReport::BadRows*>;
  std::vector<Group> groups;
  std::map<std::pair<std::string, std::string>, std::size_t> by_fault;
  std::int64_t unlisted = report.bad_row_count();
  for (const DataReport::BadRows& rows : report.bad_rows()) {
    const auto [found, is_new] = by_fault.try_emplace({rows.file(), rows.reason()}, groups.size());
    if (is_new) groups.emplace_back();
    groups[found->second].push_back(&rows);
    unlisted -= rows.count();
  }
  std::vector<std::string> lines;
  for (const Group& group : groups) {
    std::vector<std::pair<std::int64_t, std::int64_t>> runs;
    std::int64_t count = 0;
    for (const DataReport::BadRows* rows : group) {
      if (runs.empty() || runs.back().second + 1 != rows->first())
        runs.emplace_back(rows->first(), 0);
      runs.back().second = rows->last();
      count += rows->count();
    }
    std::vector<std::string> places;
    places.reserve(runs.size());
    for (const auto& [first, last] : runs)
      places.push_back(first == last ? std::to_string(first)
                                     : fmt::format("{} to {}", first, last));
    const DataReport::BadRows& first = *group.front();
    for (std::size_t at = 0; at < places.size(); at += kPlacesALine) {
      const auto some = std::span(places).subspan(at, std::min(kPlacesALine, places.size() - at));
      const std::string total =
          count > 1 && at == 0
              ? fmt::format(" ({} rows{})", count, places.size() > kPlacesALine ? " in all" : "")
              : "";
      lines.push_back(without_controls(fmt::format("{}, {}{} {}{}: {}", first.file(), first.unit(),
                                                   count > 1 ? "s" : "", fmt::join(some, ", "),
                                                   total, at == 0 ? first.reason() : "the same")));
    }
  }
  if (unlisted > 0) lines.push_back(fmt::format("and {} more", unlisted));
  return lines;
}

bool is_outdated(const fs::path& prepared) {
  return fs::exists(report_path(prepared)) && read_report(prepared).source_sha256().empty();
}

std::string describe_shapes(const DataReport::Part& part) {
  std::vector<std::string> shapes;
  for (const auto& [name, count] : std::map(part.shapes().begin(), part.shapes().end())) {
    shapes.push_back(part.shapes_size() == 1 ? name : fmt::format("{} ({})", name, count));
  }
  return fmt::to_string(fmt::join(shapes, ", "));
}

std::string describe_labels(const DataReport::Part& part) {
  std::vector<std::string> counts;
  for (const auto& [name, count] : std::map(part.labels().begin(), part.labels().end())) {
    if (counts.size() == kMostLabelsShown)
      return fmt::format("{}, and {} more", fmt::join(counts, ", "),
                         part.labels_size() - kMostLabelsShown);
    counts.push_back(without_controls(fmt::format("{} ({})", name, count)));
  }
  return fmt::to_string(fmt::join(counts, ", "));
}

std::string describe_shares(const DataReport::Part& part) {
  std::vector<std::string> shares;
  for (const DataReport::Share& share : part.shares())
    shares.push_back(
        fmt::format("{} from the {} of {}", share.taken(), share.rows(), share.name()));
  return fmt::to_string(fmt::join(shares, ", "));
}

std::vector<std::string> warnings_of(const DataReport& report) {
  std::vector<std::string> warnings(report.notices().begin(), report.notices().end());
  for (const DataReport::Part& part : report.parts()) {
    const auto warn = [&](const DataReport::Rows& rows, const std::string& what) {
      if (rows.count() == 0) return;
      warnings.push_back(
          fmt::format("{}: {} {}: {}{}", part.name(), counted(rows.count(), "row"), what,
                      describe_places(part, {rows.places().begin(), rows.places().end()}),
                      rows.count() > rows.places_size() ? ", ..." : ""));
    };
    for (const DataReport::Share& share : part.shares()) {
      if (share.taken() == 0)
        warnings.push_back(fmt::format("{}: no row of {} is used", part.name(), share.name()));
      if (share.taken() > kManyRepeats * share.rows())
        warnings.push_back(fmt::format("{}: each row of {} comes about {} times an epoch",
                                       part.name(), share.name(), share.taken() / share.rows()));
    }
    if (const auto name = part.shares().empty() ? stray_split(part) : std::nullopt) {
      warnings.push_back(fmt::format(
          "{}: {} is trained on too; as dataset_name, a folder is split by its files' names",
          part.name(), *name));
    }
    warn(part.cut(),
         part.longest_source() > 0 ? "with a target that is cut at max_target_length"
         : part.learnt_tokens() == 0
             ? fmt::format("cut at max_length {}", report.max_length())
             : fmt::format("cut, with learnt tokens beyond max_length {}", report.max_length()));
    warn(part.cut_sources(), "with a source that is cut at max_source_length");
    warn(part.dropped(), fmt::format("dropped, {} max_length {}",
                                     part.learnt_tokens() == 0 && part.examples() > 0
                                         ? "being longer than"
                                         : "with nothing to learn within",
                                     report.max_length()));
    warn(part.equal_answers(), "whose two answers are equal");
    warn(part.equal_once_cut(),
         fmt::format("whose two answers are equal once cut to max_length {}", report.max_length()));
    warn(part.empty_answers(), "with an empty answer");
    warn(part.empty_prompts(), "with an empty prompt");
    warn(part.unknown_characters(),
         "with characters that the tokenizer lacks, and that the model can neither read nor write");
    warn(part.lost_reasoning(), "with reasoning that the chat template leaves out");
    warn(part.lost_tools(), "with tools that the chat template leaves out");
    warn(part.duplicates(), "duplicating an earlier one");
    warn(part.overlap(), "overlapping with the training rows");
    if (const std::vector<std::string> unseen = labels_never_trained(report, part);
        !unseen.empty()) {
      warnings.push_back(fmt::format(
          "{}: no training row has the {} {:?}{}", part.name(),
          unseen.size() > 1 ? "labels" : "label",
          fmt::join(std::span(unseen).first(std::min(unseen.size(), kMostLabelsShown)), ", "),
          unseen.size() > kMostLabelsShown ? ", ..." : ""));
    }
  }
  return warnings;
}

}  // namespace hone::data
