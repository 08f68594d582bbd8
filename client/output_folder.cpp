#include "client/output_folder.h"

#include <algorithm>
#include <regex>

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/model_folder.h"

namespace hone::client {
namespace {

constexpr const char* kScratch = ".hone";
constexpr const char* kDownloadPrefix = "download-";

}  // namespace

OutputFolder::OutputFolder(const fs::path& path)
    : path_(expand_home(path)),
      created_(!fs::exists(path_)),
      lock_(File::for_reading(make_folder(path_))) {
  if (!lock_.try_lock()) refuse("another hone is writing to {}", path.string());
  remove_temporary_folders(scratch());
}

OutputFolder::~OutputFolder() {
  // These succeed only on an empty folder.
  std::error_code not_empty;
  fs::remove(scratch(), not_empty);
  if (created_) fs::remove(path_, not_empty);
}

fs::path OutputFolder::scratch() const { return path_ / kScratch; }

fs::path OutputFolder::runs() const { return path_ / "runs"; }

void OutputFolder::require_empty() const {
  for (const auto& entry : fs::directory_iterator(path_)) {
    if (entry == scratch() || entry == runs()) continue;
    refuse("{} is not empty: choose another output_dir, or pass --overwrite_output_dir{}",
           path_.string(), checkpoints().empty() ? "" : " or --resume_from_checkpoint");
  }
}

std::map<std::int64_t, fs::path> OutputFolder::checkpoints() const {
  static const std::regex kName(R"(checkpoint-(\d{1,18}))");
  std::map<std::int64_t, fs::path> found;
  for (const auto& entry : fs::directory_iterator(path_)) {
    const std::string name = entry.path().filename();
    if (std::smatch match; std::regex_match(name, match, kName))
      found[std::stoll(match[1])] = entry;
  }
  return found;
}

fs::path OutputFolder::checkpoint_path(std::int64_t step) const {
  return path_ / fmt::format("checkpoint-{}", step);
}

// Moving it first means that an interruption leaves no half of a checkpoint under its name.
void OutputFolder::discard(const fs::path& entry) const {
  if (fs::exists(entry)) fs::rename(entry, TemporaryFolder(scratch()).path() / "discarded");
}

void OutputFolder::make_room() {
  const auto kept_step = std::exchange(replace_after_, std::nullopt);
  if (!kept_step) return;
  for (const auto& [step, folder] : checkpoints()) {
    if (step > *kept_step) discard(folder);
  }
  for (const auto& entry : fs::directory_iterator(path_)) {
    if (is_part_of_a_result(entry.path().filename())) fs::remove_all(entry);
  }
}

void OutputFolder::drop_unfinished_downloads(const fs::path& but) const {
  for (const fs::path& entry : list_folder(scratch())) {
    if (entry != but && entry.filename().string().starts_with(kDownloadPrefix))
      fs::remove_all(entry);
  }
}

fs::path OutputFolder::fetch(const Client& client, const Files& files) const {
  Sha256 identity;
  for (const v1::File& file : files) identity.add(file.path() + file.sha256());
  fs::path folder = scratch() / (kDownloadPrefix + identity.finish().substr(0, 16));
  drop_unfinished_downloads(folder);
  client.download(files, make_folder(folder));
  return folder;
}

void OutputFolder::write_checkpoint(const Client& client, const v1::Checkpoint& checkpoint) {
  const fs::path whole = fetch(client, checkpoint.files());
  make_room();
  discard(checkpoint_path(checkpoint.step()));
  rename_durably(whole, checkpoint_path(checkpoint.step()));
  if (held_) note_checkpoint(checkpoint.step());
}

void OutputFolder::note_checkpoint(std::int64_t step) {
  v1::Checkpoint& checkpoint = (*held_)[step];
  checkpoint.set_step(step);
  checkpoint.set_interim(is_interim_checkpoint(checkpoint_path(step)));
  checkpoint.set_model_only(!has_resume_state(checkpoint_path(step)));
}

void OutputFolder::write_result(const Client& client, const Files& files) {
  const fs::path whole = fetch(client, files);
  make_room();
  // Nothing loads the folder until it has its config.
  std::vector<std::string> names = list_files(whole);
  std::ranges::partition(names, [](const std::string& name) {
    return name != "config.json" && name != "adapter_config.json";
  });
  for (const std::string& name : names) rename_durably(whole / name, path_ / name);
  fs::remove_all(whole);
}

void OutputFolder::drop_old_checkpoints(std::int64_t limit, std::int64_t best_step) {
  if (!held_) {
    held_.emplace();
    for (const auto& [step, folder] : checkpoints()) note_checkpoint(step);
  }
  std::vector<v1::Checkpoint> candidates;
  for (const auto& [step, checkpoint] : *held_) candidates.push_back(checkpoint);
  for (const std::int64_t step : checkpoints_to_drop(candidates, limit, best_step)) {
    discard(checkpoint_path(step));
    held_->erase(step);
  }
  // Without a limit, a scheduled one stays for good.
  if (limit == 0) std::erase_if(*held_, [](const auto& entry) { return !entry.second.interim(); });
}

void OutputFolder::drop_interim_checkpoints() const {
  for (const auto& [step, folder] : checkpoints()) {
    if (is_interim_checkpoint(folder)) discard(folder);
  }
}

}  // namespace hone::client
