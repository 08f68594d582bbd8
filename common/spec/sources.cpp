#include "common/spec/sources.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <cmath>
#include <regex>

#include "common/base/files.h"
#include "common/base/text.h"
#include "common/formats/data_format.h"

namespace hone::spec {
namespace {

constexpr std::size_t kLongestSlices = 1000;

std::optional<Slice::Bound> parse_bound(std::string text, const std::string& key) {
  if (text.empty()) return std::nullopt;
  Slice::Bound bound{0, text.ends_with('%')};
  if (!absl::SimpleAtoi(absl::StrReplaceAll(text, {{"%", ""}, {"_", ""}}), &bound.value) ||
      (bound.is_percentage && (bound.value < -100 || bound.value > 100)))
    refuse("{}: a slice cannot have the bound {}", key, text);
  return bound;
}

std::vector<std::string> one_or_several(const Json& value, const std::string& source) {
  Fields fields(Json{{"data_files", value.is_string() ? Json::array({value}) : value}}, source);
  return fields.require<std::vector<std::string>>("data_files");
}

// Those of the one split that its slices name, each under `data_dir`.
std::string files_of_builder(const Source& source) {
  const std::string split = source.slices.front().split.empty() ? "train" : source.slices[0].split;
  Json named = source.data_files;
  if (named.is_null() && source.data_dir.empty())
    refuse("{}: the path {} needs data_files", source.key, source.path);
  if (named.is_null()) return source.data_dir;
  if (named.is_object() && !named.contains(split))
    refuse("{}: data_files has no split '{}'", source.key, split);
  std::vector<std::string> paths =
      one_or_several(named.is_object() ? named[split] : named, source.key);
  for (std::string& path : paths) path = fs::path(source.data_dir) / path;
  return fmt::to_string(fmt::join(paths, "\n"));
}

void settle_files(Source& source) {
  const bool is_builder = std::ranges::count(builder_names(), source.path) > 0;
  if (!is_builder && !format_of(source.path).kind) return;
  const bool has_splits = is_builder && source.data_files.is_object();
  for (const Slice& slice : source.slices) {
    if (has_splits ? slice.split != source.slices.front().split
                   : !slice.split.empty() && slice.split != "train")
      refuse("{}: files have one split, {}, and not '{}'", source.key,
             has_splits ? "here " + source.slices.front().split : "train", slice.split);
  }
  if (!source.config.empty() || source.revision != "main" ||
      (!is_builder && (!source.data_dir.empty() || !source.data_files.is_null())))
    refuse("{}: {} stands for files, so the keys of a data set do not apply", source.key,
           source.path);
  if (is_builder) source.path = files_of_builder(source);
  source.is_files = true;
  source.data_dir.clear();
  source.data_files = nullptr;
}

}  // namespace

bool Slice::needs_count() const {
  return std::ranges::any_of(std::array{from, to}, [](const std::optional<Bound>& bound) {
    return bound && (bound->is_percentage || bound->value < 0);
  });
}

// As in `datasets`, a half goes to the even number.
std::pair<std::int64_t, std::int64_t> Slice::range_in(std::int64_t rows) const {
  const auto place = [&](const Bound& bound) {
    const std::int64_t row = bound.is_percentage
                                 ? std::llrint(static_cast<double>(bound.value * rows) / 100)
                                 : bound.value;
    return std::clamp<std::int64_t>(row < 0 ? rows + row : row, 0, rows);
  };
  const std::int64_t first = from ? place(*from) : 0;
  return {first, std::max(first, to ? place(*to) : rows)};
}

std::vector<Slice> parse_slices(const std::string& text, const std::string& key) {
  static const std::regex kForm(R"(([^\[\]:%]+)(?:\[(-?[\d_]+%?)? *: *(-?[\d_]+%?)?\])?)");
  if (text.size() > kLongestSlices) refuse("{} may have {} characters", key, kLongestSlices);
  std::vector<Slice> slices;
  for (const auto piece : absl::StrSplit(text, '+')) {
    const std::string one(stripped(std::string_view(piece.data(), piece.size())));
    std::smatch found;
    if (!std::regex_match(one, found, kForm))
      refuse("{}: '{}' is no split; write it as train, train[:5%] or train[100:200]+test", key,
             one);
    slices.push_back({found[1], parse_bound(found[2], key), parse_bound(found[3], key)});
  }
  return slices;
}

Source parse_source(const Json& entry, const std::string& key) {
  if (!entry.is_string() && !entry.is_object())
    refuse("{}: expected a path, or a mapping with one", key);
  Fields fields(entry.is_string() ? Json{{"path", entry}} : entry, key);
  Source source{.key = key,
                .path = fields.require<std::string>("path"),
                .columns = fields.get<std::vector<std::string>>("columns", {}),
                .fraction = fields.find<double>("fraction"),
                .weight = fields.find<double>("weight"),
                .revision = fields.get<std::string>("revision", "main"),
                .config = fields.get<std::string>("name", ""),
                .data_dir = fields.get<std::string>("data_dir", ""),
                .data_files = fields.get("data_files", Json())};
  if (const auto split = fields.find<std::string>("split"))
    source.slices = parse_slices(*split, key + ": split");
  if (fields.mentions("type"))
    refuse("{}: `type` is Axolotl's; `hone init --from` translates its recipes", key);
  fields.refuse_unread();
  if (source.path.empty()) refuse("{}: path is empty", key);
  for (const auto& [name, share] :
       {std::pair("fraction", source.fraction), {"weight", source.weight}}) {
    if (share && !(*share >= 0 && *share <= 1e12))
      refuse("{}: {} must be from 0 to 1e12, got {}", key, name, *share);
  }
  settle_files(source);
  return source;
}

const std::vector<std::string>& builder_names() {
  static const std::vector<std::string> kNames = {"arrow", "csv", "json", "parquet", "text"};
  return kNames;
}

}  // namespace hone::spec
