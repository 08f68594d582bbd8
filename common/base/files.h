// Files whose errors name the path, and whose writes can be made to last.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace hone {

namespace fs = std::filesystem;

// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();
  int get() const { return number_; }

 private:
  int number_;
};

class File {
 public:
  // Also opens a folder, to lock or sync it.
  static File for_reading(const fs::path& path);
  // Creates the file and its folder if they are missing, and keeps what it holds.
  static File for_writing(const fs::path& path);

  const fs::path& path() const { return path_; }
  int descriptor() const { return descriptor_.get(); }
  std::int64_t size() const;
  // Fewer than `size` bytes only at the end of the file.
  std::string read(std::int64_t offset, std::size_t size) const;
  void write(std::int64_t offset, std::string_view bytes) const;
  void append(std::string_view bytes) const { write(size(), bytes); }
  void truncate() const;
  void sync() const;
  // A lock lasts until the file is closed. `try_lock` is false if another's is in the way.
  enum class Lock { kExclusive, kShared };
  bool try_lock(Lock kind = Lock::kExclusive) const;
  void lock(const std::stop_token& stop, Lock kind = Lock::kExclusive) const;

 private:
  File(fs::path path, int flags);
  fs::path path_;
  Descriptor descriptor_;
};

// A whole file, read-only, in the address space.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);
  MappedFile(MappedFile&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  ~MappedFile();
  std::string_view bytes() const { return bytes_; }
  // Takes what has been read out of this process's memory. It can be read again.
  void release() const;

 private:
  std::string_view bytes_;
};

// A new folder that only this user can enter, removed with all that it holds.
class TemporaryFolder {
 public:
  explicit TemporaryFolder(const fs::path& parent = fs::temp_directory_path());
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();
  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

// Removes the temporary folders that a killed process left in `parent`.
void remove_temporary_folders(const fs::path& parent);

template <class T>
std::string_view bytes_of(std::span<T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

std::string read_file(const fs::path& path);
// Replaces the file as a whole, or not at all.
void write_file(const fs::path& path, std::string_view bytes);
// Syncs `from`, renames it and syncs the new parent, so that `to` survives a power cut.
void rename_durably(const fs::path& from, const fs::path& to);
// Creates the folder and its parents if they are missing.
fs::path make_folder(const fs::path& folder);
// The same, so that they survive a power cut.
fs::path make_durable_folder(const fs::path& folder);
// The same, and a new `folder` is closed to other users.
fs::path make_private_folder(const fs::path& folder);
// The entries of a folder, sorted; none if it is missing.
std::vector<fs::path> list_folder(const fs::path& folder);
// The bytes of a file, or of the files under a folder; 0 for what is missing.
std::int64_t size_on_disk(const fs::path& path);

// The same only for the same file on this machine, untouched.
std::string file_identity(const fs::path& path);

// Throws Code::kResourceExhausted if that many more bytes would leave the folder's disk under 5% or
// 256 MiB, whichever is less.
void require_room_on_disk(const fs::path& folder, std::int64_t bytes);
// The relative paths of the files under `folder`, sorted.
std::vector<std::string> list_files(const fs::path& folder);

// Refuses a name from outside that could lead out of the folder that it is joined to.
std::string checked_relative(const std::string& name);
// Whether `path` is `folder` or lies under it, going by the names alone.
bool is_within(const fs::path& path, const fs::path& folder);
// The absolute path, with a leading `~/` as the user's home.
fs::path expand_home(const std::string& path);
// Hone's folder in the user's cache. It may not exist yet.
fs::path user_cache_folder();
// A program that is installed beside the running one.
fs::path sibling_program(const std::string& name);

}  // namespace hone
