// Bounds on what comes from outside. docs/access.md states them.
#pragma once

#include <cstdint>

namespace hone::limits {

// One message to the server, and so a job with its prompts and its list of files.
inline constexpr int kRequestBytes = 16 << 20;
// Events or chats are put into one message up to this size, well under gRPC's usual limit of 4 MiB.
inline constexpr std::size_t kBatchBytes = 1 << 20;
// Files travel in pieces of this size.
inline constexpr std::int64_t kChunkBytes = 1 << 20;
// A row that goes to a job's scorer, which with its answers must fit in such a message.
inline constexpr std::int64_t kScoredRowBytes = 4 << 20;
// A job file, and a job's settings with its chat template.
inline constexpr std::int64_t kSpecBytes = 1 << 20;
// Values in a job file once its aliases are expanded.
inline constexpr std::int64_t kSpecValues = 100'000;
// Files in a job's inputs, a checkpoint or a result.
inline constexpr int kFiles = 10'000;
// One image, as a file and decoded.
inline constexpr std::int64_t kImageBytes = 256 << 20;
inline constexpr std::int64_t kImagePixels = 8192 * std::int64_t{8192};
// The memory of a preparation, which reads users' rows, tokenizers and templates.
inline constexpr std::int64_t kPreparationBytes = std::int64_t{4} << 30;
// The processor's time for reading a chat template, or for one render of it.
inline constexpr int kTemplateSeconds = 5;

}  // namespace hone::limits
