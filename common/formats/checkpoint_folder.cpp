#include "common/formats/checkpoint_folder.h"

#include <set>

#include "common/base/json.h"
#include "common/base/proto_json.h"

namespace hone {
namespace {

constexpr int kFormatVersion = 3;
constexpr int kFirstWithManifest = 2;
constexpr const char* kManifestFile = "manifest.json";

// A user may keep other files, such as notes or an export, in a checkpoint's folder.
bool decides_a_resume(const std::string& name) {
  const bool is_read = name.find('/') == std::string::npos || name.starts_with("best/");
  return is_read && (name.find(".safetensors") != std::string::npos || name == kResumeStateFile ||
                     name == "trainer_state.json");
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
  if (version > kFormatVersion) {
    fail(Code::kFailedPrecondition, "the checkpoint has format {:g}, and this Hone reads up to {}",
         version, kFormatVersion);
  }
  ResumeState state;
  read_message(folder / kResumeStateFile, state);
  const internal::UpdaterState& updater = state.updater();
  if (updater.image_updates() < 0 ||
      updater.image_updates() > std::max<std::int64_t>(updater.updates(), 0))
    refuse("{}: {} of the updates cannot have had an image", kResumeStateFile,
           updater.image_updates());
  if (updater.updates() < 0 || updater.updates() > state.step()) {
    refuse("{}: {} updates in {} steps cannot be", kResumeStateFile, state.updater().updates(),
           state.step());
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
  const bool sealed = read_resume_state(folder).format_version() >= kFirstWithManifest;
  if (!sealed && !fs::exists(folder / kManifestFile)) return;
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
