#include "data/prepare/token_cache.h"

#include <spdlog/spdlog.h>

#include "common/base/cache_entries.h"
#include "common/base/error.h"
#include "common/base/hash.h"
#include "common/base/proto_json.h"
#include "common/base/text.h"
#include "common/spec/data_parts.h"
#include "common/spec/keys.h"

namespace hone::data {
namespace {

constexpr std::int64_t kMostBytes = std::int64_t{10} << 30;

// The hashes of the sources that make tokens, so that no other build's are taken.
constexpr char kSourceHashes[] = {
// NOLINT(modernize-avoid-c-arrays)
#include "source_hashes.inc"
};

// Every key of the groups on rows counts, so that a new one cannot be forgotten.
v1::JobSpec deciding_keys(const v1::JobSpec& spec) {
  v1::JobSpec keys = spec;
  std::string group;
  for (const spec::Field* field : spec::all_fields()) {
    if (spec::key_of(*field).has_group()) group = spec::key_of(*field).group();
    if (group != "Data" && group != "Translation")
      v1::JobSpec::GetReflection()->ClearField(&keys, field);
  }
  keys.clear_overwrite_cache();
  if (spec.method() != "sft") keys.set_method(spec.method());
  if (spec::holds_out(spec)) keys.set_data_seed(static_cast<std::int64_t>(spec::data_seed(spec)));
  return keys;
}

// What an entry of `datasets` or `validation_sets` takes of its files.
std::string describe_entry(const spec::Source& source) {
  std::string text = fmt::format("{} {} {} {}", source.key, source.columns,
                                 source.fraction.value_or(-1), source.weight.value_or(-1));
  for (const spec::Slice& slice : source.slices) {
    for (const auto& bound : {slice.from, slice.to})
      text += bound ? fmt::format(" {} {}", bound->value, bound->is_percentage) : " open";
  }
  return text;
}

// Their hashes by their names.
std::map<std::string, std::string> files_of(const DataReport& report) {
  std::map<std::string, std::string> files;
  for (const DataReport::Part& part : report.parts()) {
    files[tokens_path("", part.key())] = part.tokens_sha256();
    if (!part.references_sha256().empty())
      files[references_path("", part.key())] = part.references_sha256();
  }
  return files;
}

void link_or_copy(const fs::path& from, const fs::path& to) {
  fs::remove(to);
  std::error_code on_another_disk;
  fs::create_hard_link(from, to, on_another_disk);
  if (on_another_disk) fs::copy_file(from, to);
}

}  // namespace

std::string hash_of_source(const internal::Task& task, const std::string& model) {
  Sha256 hash;
  const auto add = [&](std::string_view piece) { hash.add(sha256(piece)); };
  add(model);
  v1::JobSpec keys = deciding_keys(task.job().spec());
  // Where the rows lie does not matter.
  keys.clear_train_file();
  keys.clear_validation_file();
  keys.clear_test_file();
  keys.clear_dataset_name();
  keys.clear_datasets();
  keys.clear_validation_sets();
  add(keys.SerializeAsString());
  for (const spec::Source& source : spec::data_sources(task.job().spec())) {
    if (source.key.find('.') != std::string::npos) add(describe_entry(source));
  }
  for (const internal::Task::DataFile& file : task.data_files()) {
    add(file.key());
    if (file.source() > 0 || file.slice() > 0)
      add(fmt::format("{} {}", file.source(), file.slice()));
    add(file.on_demand() ? file.commit() + file.name() : file.sha256());
  }
  return hash.finish();
}

TokenCache::TokenCache(const internal::Task& task, const std::string& source) : task_(task) {
  if (task.token_cache().empty() || task.token_cache() == "none") return;
  Sha256 key;
  const auto add = [&](std::string_view piece) { key.add(sha256(piece)); };
  add({kSourceHashes, sizeof kSourceHashes});
  add(source);
  add(std::to_string(task.job().summary().defaults_edition()));
  // The report names the files.
  add(deciding_keys(task.job().spec()).SerializeAsString());
  for (const internal::Task::DataFile& file : task.data_files()) add(file.name());
  entry_ = fs::path(task.token_cache()) / key.finish();
}

std::optional<DataReport> TokenCache::fetch() const try {
  if (entry_.empty() || task_.job().spec().overwrite_cache() || !fs::exists(report_path(entry_)))
    return std::nullopt;
  const File in_use = use_entry(entry_);
  DataReport report = read_report(entry_);
  if (report.parts().empty()) return std::nullopt;
  const std::map<std::string, std::string> files = files_of(report);
  for (const auto& [name, hash] : files) {
    if (sha256_of_file(entry_ / name) != hash) return std::nullopt;
  }
  for (const auto& [name, hash] : files)
    link_or_copy(entry_ / name, fs::path(task_.output_dir()) / name);
  report.set_from_cache(true);
  return report;
} catch (const std::runtime_error& error) {
  spdlog::debug("cached tokens are not used: {}", error.what());
  return std::nullopt;
}

void TokenCache::store(const DataReport& report) const try {
  if (entry_.empty()) return;
  const fs::path root = make_private_folder(entry_.parent_path());
  const File in_use = use_entry(entry_);
  for (const auto& [name, hash] : files_of(report))
    link_or_copy(fs::path(task_.output_dir()) / name, entry_ / name);
  write_message(report_path(entry_), report);

  // The folder may be one that the user has other things in.
  std::vector<fs::path> entries = list_folder(root);
  std::erase_if(entries,
                [](const fs::path& entry) { return !is_sha256(entry.filename().string()); });
  std::int64_t bytes = 0;
  for (const fs::path& entry : entries) bytes += size_on_disk(entry);
  free_entries(entries, bytes - kMostBytes);
} catch (const std::runtime_error& error) {
  spdlog::debug("tokens are not cached: {}", error.what());
}

std::string default_token_cache() {
  if (const auto named = environment("HONE_TOKEN_CACHE"))
    return *named == "none" ? *named : expand_home(*named).string();
  return user_cache_folder() / "tokens";
}

}  // namespace hone::data
