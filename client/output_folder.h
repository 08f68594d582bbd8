#pragma once

#include <map>
#include <optional>

#include "client/client.h"

namespace hone::client {

// The folder that a result and its checkpoints are written to. Each appears whole or not at all,
// and what the folder held is touched only when there is something to put in its place.
class OutputFolder {
 public:
  // Creates the folder if it is missing, and refuses one that another `hone` is writing to.
  explicit OutputFolder(const fs::path& path);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  // Also removes the folder, if this made it and nothing was written.
  ~OutputFolder();

  const fs::path& path() const { return path_; }
  // For temporary files on the same disk.
  fs::path scratch() const;

  // For TensorBoard's event files.
  fs::path runs() const;

  // Refuses a folder that holds anything but those two.
  void require_empty() const;
  std::map<std::int64_t, fs::path> checkpoints() const;
  fs::path checkpoint_path(std::int64_t step) const;

  // At the next write, removes an earlier result and the checkpoints after `step`. Other files
  // stay.
  void replace_after(std::int64_t step) { replace_after_ = step; }
  void write_checkpoint(const Client& client, const v1::Checkpoint& checkpoint);
  void write_result(const Client& client, const Files& files);
  // By the server's rule.
  void drop_old_checkpoints(std::int64_t limit, std::int64_t best_step);
  void drop_interim_checkpoints() const;
  // A download that breaks off otherwise stays in `scratch()`, for the same one to go on from.
  void drop_unfinished_downloads(const fs::path& but = {}) const;

 private:
  fs::path fetch(const Client& client, const Files& files) const;
  void make_room();
  void note_checkpoint(std::int64_t step);
  void discard(const fs::path& entry) const;

  fs::path path_;
  bool created_;
  File lock_;
  std::optional<std::int64_t> replace_after_;
  // The checkpoints that may yet be dropped, once the folder has been read.
  std::optional<std::map<std::int64_t, v1::Checkpoint>> held_;
};

}  // namespace hone::client
