#include "common/formats/checkpoint_folder.h"

#include <set>

#include "common/base/json.h"
#include "common/base/proto_json.h"

namespace hone {
namespace {

constexpr int kFormatVersion = 3;
constexpr int kOldestVersion = 2;
constexpr const char* kManifestFile = "manifest.json";

// A user may keep other files, such as notes or an export, in a checkpoint's folder.
bool decides_a_resume(const std::string& name) {
  const bool is_read = name.find('/') == std::string::npos || name.starts_with("best/");
  return is_read && (name.find(".safetensors") != std::string::npos || name == kResumeStateFile ||
                     name == "trainer_state.json");
}

void upgrade_from_format_2(ResumeState& state) {
  internal::UpdaterState& updater = *state.mutable_updater();
  if (updater.image_updates() < 0) refuse("{}: image_updates cannot be negative", kResumeStateFile);
  for (const char* role : {"tower", "projector"})
    (*updater.mutable_missed_updates())[role] = updater.updates() - updater.image_updates();
  updater.clear_image_updates();
  if (state.has_arithmetic()) state.mutable_arithmetic()->clear_recompute();
}

internal::Manifest read_manifest(const fs::path& folder) {
  if (!fs::is_regular_file(folder / kManifestFile)) {
    refuse("the checkpoint is not whole: {} is missing", kManifestFile);
  }
  internal::Manifest manifest;
  read_message(folder / kManifestFile, manifest);
  return manifest;
}

}  // namespace

void write_resume_state(const fs::path& folder, ResumeState state) {
  state.set_format_version(kFormatVersion);
  write_message(folder / kResumeStateFile, state);
}

bool has_resume_state(const fs::path& folder) {
  return fs::is_regular_file(folder / kResumeStateFile);
}

ResumeState read_resume_state(const fs::path& folder) {
  if (!has_resume_state(folder)) {
    refuse(
        "the folder has no {}, so it is not a whole Hone checkpoint; to start from its weights, "
        "give it as the model or the adapter",
        kResumeStateFile);
  }
  const auto version = Fields(read_json(folder / kResumeStateFile), kResumeStateFile)
                           .require<double>("format_version");
  if (version < kOldestVersion || version > kFormatVersion) {
    fail(Code::kFailedPrecondition, "the checkpoint has format {:g}, and this Hone reads {} to {}",
         version, kOldestVersion, kFormatVersion);
  }
  ResumeState state;
  read_message(folder / kResumeStateFile, state);
  const std::int64_t updates = state.updater().updates();
  if (updates < 0 || updates > state.step())
    refuse("{}: {} updates in {} steps cannot be", kResumeStateFile, updates, state.step());
  if (version == 2) upgrade_from_format_2(state);
  for (const auto& [role, missed] : state.updater().missed_updates()) {
    if (missed < 0 || missed > updates)
      refuse("{}: the {} cannot have missed {} of {} updates", kResumeStateFile, role, missed,
             updates);
  }
  return state;
}

Files seal_checkpoint(const fs::path& folder, const Files& elsewhere, bool interim,
                      const std::stop_token& stop) {
  Files own = describe_folder(folder, stop);
  internal::Manifest manifest;
  *manifest.mutable_files() = own;
  manifest.mutable_files()->MergeFrom(elsewhere);
  manifest.set_interim(interim);
  write_message(folder / kManifestFile, manifest);
  *own.Add() = describe_file(folder / kManifestFile, kManifestFile, stop);
  return own;
}

bool is_interim_checkpoint(const fs::path& folder) try {
  return read_manifest(folder).interim();
} catch (const Error&) {
  return false;
}

void verify_checkpoint(const fs::path& folder, const std::stop_token& stop) {
  read_resume_state(folder);
  const internal::Manifest manifest = read_manifest(folder);
  std::set<std::string> listed;
  for (const v1::File& file : manifest.files()) listed.insert(file.path());
  for (const std::string& name : list_files(folder)) {
    if (decides_a_resume(name) && !listed.contains(name))
      refuse("the checkpoint is not whole: {} does not list {}", kManifestFile, name);
  }
  for (const v1::File& file : manifest.files()) {
    if (!has_content(folder / checked_relative(file.path()), file, stop)) {
      refuse("the checkpoint is not whole: {} is missing or has changed", file.path());
    }
  }
}

}  // namespace hone
