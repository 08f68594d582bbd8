#include "worker/objectives/reference.h"

#include <cstring>

#include "common/base/hash.h"

namespace hone::train {
namespace {

constexpr std::size_t kRecordBytes = sizeof(std::uint64_t) + sizeof(float);

// The first label tells only which side of a pair a sequence is.
std::vector<std::uint64_t> keys_of(Examples examples) {
  std::vector<std::uint64_t> keys;
  for (const data::Example& sequence : data::sequences_of(examples)) {
    Sha256 hash;
    hash.add(bytes_of(sequence.ids));
    hash.add(bytes_of(sequence.labels.subspan(1)));
    keys.push_back(std::stoull(hash.finish().substr(0, 16), nullptr, 16));
  }
  return keys;
}

}  // namespace

void Reference::keep(Examples examples, const arch::Layout& layout) {
  const std::vector<std::uint64_t> keys = keys_of(examples);
  if (std::ranges::all_of(keys, [&](std::uint64_t key) { return kept_.contains(key); })) return;
  const Tensor scores = score(engine_, examples, layout).cpu();
  for (const float* next = scores.const_data_ptr<float>(); const std::uint64_t key : keys)
    kept_.try_emplace(key, *next++);
}

Tensor Reference::log_probs(Examples examples, const arch::Layout& layout) const {
  if (!is_kept_) return score(engine_, examples, layout, /*without_adapter=*/true);
  std::vector<float> scores;
  for (const std::uint64_t key : keys_of(examples)) scores.push_back(kept_.at(key));
  return send_table(scores, std::ssize(scores) / std::ssize(examples), engine_.model.device());
}

void Reference::save(const fs::path& file) const {
  std::vector<std::pair<std::uint64_t, float>> sorted(kept_.begin(), kept_.end());
  std::ranges::sort(sorted);
  std::string bytes;
  for (const auto& [key, value] : sorted)
    bytes.append(bytes_of(std::span(&key, 1))).append(bytes_of(std::span(&value, 1)));
  write_file(file, bytes);
}

void Reference::load(const fs::path& file) {
  const std::string bytes = read_file(file);
  if (bytes.size() % kRecordBytes != 0)
    refuse("the checkpoint's {} is cut short", file.filename().string());
  for (std::size_t at = 0; at < bytes.size(); at += kRecordBytes) {
    std::uint64_t key = 0;
    std::memcpy(&key, &bytes[at], sizeof key);
    std::memcpy(&kept_[key], &bytes[at + sizeof key], sizeof(float));
  }
}

}  // namespace hone::train
