#include "server/blobs/folder_blobs.h"

#include <spdlog/spdlog.h>

#include "common/base/error.h"

namespace hone::server {
namespace {

constexpr const char* kUploads = "partial";

}  // namespace

// It opens the file for each chunk, as another stream may have finished or discarded it.
class FolderBlobs::FileWriter final : public Writer {
 public:
  FileWriter(FolderBlobs& blobs, Upload upload, std::int64_t size, Record record)
      : blobs_(blobs), upload_(std::move(upload)), size_(size), record_(std::move(record)) {}

  bool write(std::int64_t offset, std::string_view bytes) override {
    const File partial = File::for_writing(blobs_.partial_of(upload_));
    if (offset > partial.size()) fail_with_gap(offset, partial.size());
    partial.write(offset, bytes);
    if (partial.size() < size_) return false;
    if (partial.size() > size_ || sha256_of_file(partial.path()) != upload_.sha256) {
      fs::remove(partial.path());
      fail_with_other_hash(upload_.sha256);
    }
    blobs_.store_.write(record_);
    rename_durably(partial.path(), blobs_.path_of(upload_.sha256));
    return true;
  }

  std::int64_t pause() override { return blobs_.received_bytes(upload_); }

 private:
  FolderBlobs& blobs_;
  Upload upload_;
  std::int64_t size_;
  Record record_;
};

FolderBlobs::FolderBlobs(const fs::path& data_folder, Store& store)
    : root_(make_durable_folder(data_folder / "blobs")), store_(store) {}

std::string FolderBlobs::identity(bool makes_it) {
  if (!store_.is_shared()) return setting::kBlobsBeside;
  const fs::path file = root_.parent_path() / "blobs.id";
  if (makes_it && !fs::exists(file)) write_file(file, random_id());
  return fs::exists(file) ? read_file(file) : "";
}

fs::path FolderBlobs::draft_folder(const std::string& user) {
  return root_ / kUploads / sha256(user).substr(0, 16);
}

fs::path FolderBlobs::partial_of(const Upload& upload) {
  return draft_folder(upload.user) /
         checked_relative(checked_hash(upload.sha256) + upload.lease_id);
}

std::optional<std::int64_t> FolderBlobs::size_of(Tables& /*tables*/, const std::string& sha256) {
  std::error_code missing;
  const auto size = static_cast<std::int64_t>(fs::file_size(path_of(sha256), missing));
  return missing ? std::nullopt : std::optional(size);
}

std::vector<std::string> FolderBlobs::blobs_in(const fs::path& data_folder) {
  std::vector<std::string> hashes;
  for (const fs::path& entry : list_folder(data_folder / "blobs")) {
    if (is_sha256(entry.filename().string())) hashes.push_back(entry.filename());
  }
  return hashes;
}

Chunks FolderBlobs::open(const std::string& sha256, std::int64_t offset) {
  if (!fs::exists(path_of(sha256)))
    fail(Code::kDataLoss, "the server's copy is damaged or lost ({})", place_of(sha256));
  return chunks_of_file(path_of(sha256), offset);
}

bool FolderBlobs::is_whole(const std::string& sha256) {
  return fs::exists(path_of(sha256)) && sha256_of_file(path_of(sha256)) == sha256;
}

std::unique_lock<std::mutex> FolderBlobs::lock(const std::string& sha256) {
  return std::unique_lock(mutexes_[std::hash<std::string>()(sha256) % mutexes_.size()]);
}

std::int64_t FolderBlobs::received_bytes(const Upload& upload) {
  return size_on_disk(partial_of(upload));
}

std::int64_t FolderBlobs::reserved_bytes(Tables& /*tables*/, const Upload& upload) {
  return received_bytes(upload);
}

std::int64_t FolderBlobs::reserved_bytes(Tables& /*tables*/, const std::string& user) {
  return size_on_disk(draft_folder(user));
}

std::unique_ptr<Blobs::Writer> FolderBlobs::open_upload(const Upload& upload, std::int64_t size,
                                                        Record record) {
  return std::make_unique<FileWriter>(*this, upload, size, std::move(record));
}

void FolderBlobs::adopt(const Draft& draft, const Upload& upload, const Record& record) {
  store_.write(record);
  rename_durably(draft.path(), path_of(upload.sha256));
}

void FolderBlobs::set_aside_if_damaged(const std::string& sha256) {
  if (!fs::exists(path_of(sha256)) || is_whole(sha256)) return;
  const fs::path aside = root_ / "damaged" / sha256;
  rename_durably(path_of(sha256), aside);
  spdlog::error("{} is damaged, and has been moved to {}", place_of(sha256), aside.string());
}

// The files go before the commit, in case the disk is too full for one.
bool FolderBlobs::remove_released() {
  const auto released = store_.read([](Tables& tables) { return tables.references.released(); });
  for (const auto& [id, hash] : released) {
    const auto guard = lock(hash);
    const auto [is_referenced, is_kept] = store_.read([&, &sha256 = hash](Tables& tables) {
      const bool is_in_use = tables.references.is_referenced(sha256);
      return std::pair(is_in_use, store_.keeps_blobs(tables));
    });
    if (is_kept) return false;
    if (!is_referenced) fs::remove(path_of(hash));
  }
  if (released.empty()) return false;
  store_.write([&](Tables& tables) { tables.references.forget(released); });
  return true;
}

void FolderBlobs::drop_uploads(Time before) {
  constexpr std::size_t kHashDigits = 64;
  const auto is_leased = [&](const std::string& lease_id) {
    return store_.read(
        [&](Tables& tables) { return tables.jobs.find_by_lease(lease_id).has_value(); });
  };
  for (const fs::path& folder : list_folder(root_ / kUploads)) {
    if (fs::is_regular_file(folder)) fs::remove(folder);
    for (const fs::path& file : list_folder(folder)) {
      const std::string name = file.filename();
      const std::string lease_id = name.substr(std::min(kHashDigits, name.size()));
      std::error_code finished;
      const fs::file_time_type written = fs::last_write_time(file, finished);
      if (finished) continue;
      if (std::chrono::file_clock::to_sys(written) >= before &&
          (lease_id.empty() || is_leased(lease_id)))
        continue;
      const auto guard = lock(name.substr(0, kHashDigits));
      fs::remove(file);
    }
  }
}

}  // namespace hone::server
