#pragma once

#include <array>

#include "server/blobs/blobs.h"

namespace hone::server {

// The blobs of a data folder, a file each. One server uses them, so its own locks are enough.
class FolderBlobs final : public Blobs {
 public:
  FolderBlobs(const fs::path& data_folder, Store& store);

  fs::path path_of(const std::string& sha256) const { return root_ / checked_hash(sha256); }

  std::string identity(bool makes_it) override;
  std::string name() const override { return root_.string(); }
  std::string place_of(const std::string& sha256) override { return path_of(sha256).string(); }
  std::optional<std::int64_t> size_of(Tables& tables, const std::string& sha256) override;
  std::vector<std::string> list() override { return blobs_in(root_.parent_path()); }
  Chunks open(const std::string& sha256, std::int64_t offset) override;
  bool is_whole(const std::string& sha256) override;
  std::unique_lock<std::mutex> lock(const std::string& sha256) override;
  std::int64_t received_bytes(const Upload& upload) override;
  std::int64_t reserved_bytes(Tables& tables, const Upload& upload) override;
  std::int64_t reserved_bytes(Tables& tables, const std::string& user) override;
  void require_room(std::int64_t bytes) override { require_room_on_disk(root_, bytes); }
  std::unique_ptr<Writer> open_upload(const Upload& upload, std::int64_t size,
                                      Record record) override;
  fs::path draft_folder(const std::string& user) override;
  void adopt(const Draft& draft, const Upload& upload, const Record& record) override;
  void set_aside_if_damaged(const std::string& sha256) override;
  bool remove_released() override;
  void drop_uploads(Time before) override;

  static std::vector<std::string> blobs_in(const fs::path& data_folder);

 private:
  class FileWriter;

  fs::path partial_of(const Upload& upload);

  fs::path root_;
  Store& store_;
  std::array<std::mutex, 1024> mutexes_;
};

}  // namespace hone::server
