// The files that make a model's folder a checkpoint, without any tensor library. docs/formats.md
// describes them.
#pragma once

#include "common/base/files.h"
#include "common/base/jobs.h"
#include "hone/internal/checkpoint.pb.h"

namespace hone {

using internal::ResumeState;

inline constexpr const char* kResumeStateFile = "resume_state.json";
// Among what a checkpoint pins.
inline constexpr const char* kExamplesAStep = "examples a step";
inline constexpr const char* kExamplesAnEpoch = "examples an epoch";

// Gives the state this Hone's format version.
void write_resume_state(const fs::path& folder, ResumeState state);
// Throws Code::kFailedPrecondition for a newer format, and refuses a folder without a valid state.
ResumeState read_resume_state(const fs::path& folder);
bool has_resume_state(const fs::path& folder);

// Adds the manifest to a finished folder, of which other ranks have written the files `elsewhere`.
// Returns the folder's own files, the manifest among them.
Files seal_checkpoint(const fs::path& folder, const Files& elsewhere, bool interim,
                      const std::stop_token& stop);
// Whether the manifest says so; false if it cannot be read.
bool is_interim_checkpoint(const fs::path& folder);

// Refuses a checkpoint that cannot be resumed, or that is not as it was sealed. It reads every
// byte.
void verify_checkpoint(const fs::path& folder, const std::stop_token& stop = {});

}  // namespace hone
