// Facts about jobs that the server and its clients must agree on.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "hone/v1/job.pb.h"

namespace hone {

using Files = google::protobuf::RepeatedPtrField<v1::File>;

// Whether the job has ended. Only a resume leads out of these states.
bool is_final(v1::Job::State state);

// The steps of those checkpoints, given oldest first, that are no longer kept: interim ones with a
// later one to resume from, and the oldest of the others beyond `limit`, but never their newest,
// the best or the one to resume from. A limit of 0 is none.
std::vector<std::int64_t> checkpoints_to_drop(const std::vector<v1::Checkpoint>& checkpoints,
                                              std::int64_t limit, std::int64_t best_step);

// Removes the events that a later Resumed event supersedes, which leaves each step once.
void drop_superseded(std::vector<v1::Event>& events);

// Brings the job's `metrics` and `progress` up to date with an event of its log.
void note_metrics(const v1::Event& event, v1::Job& job);
// For a job that is running and has logged a step. Evaluations and saves come on top.
std::optional<double> seconds_left(const v1::Job& job);

// The place of each answer's row.
std::vector<std::string> places_of_answers(const v1::Rollouts& rollouts);
// The first few places, as "a.jsonl, line 3; a.jsonl, line 9 and 4 more rows".
std::string describe_rows(const v1::Rollouts& rollouts);

// The compute capabilities that bring something: the first that LibTorch has code for, bf16 with
// flash attention, and FP8.
inline constexpr int kTuring = 75;
inline constexpr int kAmpere = 80;
inline constexpr int kAda = 89;
// False for 0, which is any device but an NVIDIA GPU.
inline bool is_before_ampere(int compute_capability) {
  return compute_capability > 0 && compute_capability < kAmpere;
}

// If the device cannot compute in the spec's `dtype`: what that needs.
std::optional<std::string> why_not_in_dtype(const v1::JobSpec& spec, const v1::Device& device);
// If a prepared job does not fit the device: what it needs, and the settings that would fit.
std::optional<std::string> why_too_large(const v1::Summary& summary, const v1::Device& device);

// Hashes a local file, and names it `path`.
v1::File describe_file(const std::filesystem::path& local, const std::string& path,
                       const std::stop_token& stop = {});
Files describe_folder(const std::filesystem::path& folder, const std::stop_token& stop = {});
// Whether `local` has the content that `file` describes.
bool has_content(const std::filesystem::path& local, const v1::File& file,
                 const std::stop_token& stop = {});
std::int64_t total_bytes(const Files& files);

google::protobuf::Timestamp timestamp_now();
// Since 1970.
double seconds_of(const google::protobuf::Timestamp& time);
v1::Event message_event(v1::Event::Message::Level level, const std::string& text,
                        std::int64_t step = 0);
v1::Interruption interruption(v1::Interruption::Cause cause, const std::string& reason);

}  // namespace hone
