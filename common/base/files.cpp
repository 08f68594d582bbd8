#include "common/base/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <iterator>

#include "common/base/error.h"
#include "common/base/progress.h"
#include "common/base/stop.h"
#include "common/base/text.h"

namespace hone {
namespace {

constexpr const char* kTemporaryPrefix = ".hone-temporary-";

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

File::File(fs::path path, int flags)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor() < 0) fail_with_errno("cannot open " + path_.string());
}

File File::for_reading(const fs::path& path) { return {path, O_RDONLY}; }

File File::for_writing(const fs::path& path) {
  if (path.has_parent_path()) make_folder(path.parent_path());
  return {path, O_RDWR | O_CREAT};
}

std::int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor(), &status) != 0) fail_with_errno("cannot examine " + path_.string());
  return status.st_size;
}

std::string File::read(std::int64_t offset, std::size_t size) const {
  std::string bytes(size, '\0');
  std::size_t done = 0;
  while (done < size) {
    const ssize_t count = ::pread(descriptor(), &bytes[done], size - done, offset);
    if (count < 0) fail_with_errno("cannot read " + path_.string());
    if (count == 0) break;
    done += count;
    offset += count;
  }
  bytes.resize(done);
  return bytes;
}

void File::write(std::int64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::pwrite(descriptor(), bytes.data(), bytes.size(), offset);
    if (count < 0) fail_with_errno("cannot write " + path_.string());
    bytes.remove_prefix(count);
    offset += count;
  }
}

void File::truncate() const {
  if (::ftruncate(descriptor(), 0) != 0) fail_with_errno("cannot empty " + path_.string());
}

void File::sync() const {
  if (::fsync(descriptor()) != 0) fail_with_errno("cannot sync " + path_.string());
}

bool File::try_lock(Lock kind) const {
  if (::flock(descriptor(), (kind == Lock::kShared ? LOCK_SH : LOCK_EX) | LOCK_NB) == 0)
    return true;
  if (errno != EWOULDBLOCK) fail_with_errno("cannot lock " + path_.string());
  return false;
}

void File::lock(const std::stop_token& stop, Lock kind) const {
  while (!try_lock(kind)) {
    // Another process is at work on the same file.
    note_progress();
    sleep_for(std::chrono::milliseconds(100), stop);
    throw_if_stopped(stop);
  }
}

MappedFile::MappedFile(const fs::path& path) {
  const File file = File::for_reading(path);
  const std::size_t size = file.size();
  if (size == 0) return;
  const void* address = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (address == MAP_FAILED) fail_with_errno("cannot map " + path.string());
  bytes_ = {static_cast<const char*>(address), size};
}

void MappedFile::release() const {
  ::madvise(const_cast<char*>(bytes_.data()), bytes_.size(), MADV_DONTNEED);
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) ::munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

TemporaryFolder::TemporaryFolder(const fs::path& parent) {
  std::string name = make_folder(parent) / fmt::format("{}XXXXXX", kTemporaryPrefix);
  if (!::mkdtemp(name.data())) fail_with_errno("cannot make a folder in " + parent.string());
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void remove_temporary_folders(const fs::path& parent) {
  for (const fs::path& entry : list_folder(parent)) {
    if (entry.filename().string().starts_with(kTemporaryPrefix)) fs::remove_all(entry);
  }
}

std::string read_file(const fs::path& path) {
  if (fs::is_directory(path)) refuse("{} is a folder, not a file", path.string());
  std::ifstream stream(path, std::ios::binary);
  if (!stream) fail_with_errno("cannot open " + path.string());
  return {std::istreambuf_iterator<char>(stream), {}};
}

void write_file(const fs::path& path, std::string_view bytes) {
  const File file = File::for_writing(fmt::format("{}.{}.partial", path.string(), ::gettid()));
  file.truncate();
  file.write(0, bytes);
  rename_durably(file.path(), path);
}

void rename_durably(const fs::path& from, const fs::path& to) {
  File::for_reading(from).sync();
  const fs::path parent = make_durable_folder(fs::absolute(to).parent_path());
  if (::rename(from.c_str(), to.c_str()) != 0) fail_with_errno("cannot write " + to.string());
  File::for_reading(parent).sync();
}

fs::path make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  errno = error.value();
  if (error) fail_with_errno("cannot make the folder " + folder.string());
  return folder;
}

fs::path make_durable_folder(const fs::path& folder) {
  if (std::error_code unknown; fs::is_directory(folder, unknown)) return folder;
  const fs::path parent = make_durable_folder(fs::absolute(folder).parent_path());
  make_folder(folder);
  File::for_reading(parent).sync();
  return folder;
}

fs::path make_private_folder(const fs::path& folder) {
  if (!fs::exists(folder)) fs::permissions(make_durable_folder(folder), fs::perms::owner_all);
  return folder;
}

std::vector<fs::path> list_folder(const fs::path& folder) {
  std::error_code missing;
  std::vector<fs::path> entries(fs::directory_iterator(folder, missing), fs::directory_iterator{});
  std::ranges::sort(entries);
  return entries;
}

std::int64_t size_on_disk(const fs::path& path) {
  struct stat status{};
  if (::lstat(path.c_str(), &status) != 0) return 0;
  if (!S_ISDIR(status.st_mode)) return status.st_size;
  std::int64_t total = 0;
  for (const fs::path& entry : list_folder(path)) total += size_on_disk(entry);
  return total;
}

std::string file_identity(const fs::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) fail_with_errno("cannot examine " + path.string());
  return fmt::format("{} {} {} {}.{} ", status.st_dev, status.st_ino, status.st_size,
                     status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

void require_room_on_disk(const fs::path& folder, std::int64_t bytes) {
  const fs::space_info disk = fs::space(folder);
  const auto reserve =
      static_cast<std::int64_t>(std::min<std::uintmax_t>(disk.capacity / 20, 256 << 20));
  const std::int64_t room =
      std::max<std::int64_t>(static_cast<std::int64_t>(disk.available) - reserve, 0);
  if (bytes <= room) return;
  fail(Code::kResourceExhausted, "the disk of {} is full: it has room for {}, and this needs {}",
       folder.string(), format_bytes(room), format_bytes(bytes));
}

std::vector<std::string> list_files(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) names.push_back(entry.path().lexically_relative(folder));
  }
  std::ranges::sort(names);
  return names;
}

std::string checked_relative(const std::string& name) {
  const fs::path path(name);
  const auto is_special = [](const fs::path& part) {
    return part.empty() || part == "." || part == "..";
  };
  if (name.empty() || name.find('\0') != std::string::npos || path.is_absolute() ||
      std::ranges::any_of(path, is_special)) {
    refuse("'{}' is not a plain relative path", name);
  }
  return name;
}

bool is_within(const fs::path& path, const fs::path& folder) {
  const fs::path relative = path.lexically_normal().lexically_relative(folder.lexically_normal());
  return !relative.empty() && *relative.begin() != "..";
}

fs::path expand_home(const std::string& path) {
  if (path.starts_with("~/")) return environment("HOME").value_or("") + path.substr(1);
  return fs::current_path() / path;
}

fs::path user_cache_folder() {
  return expand_home(environment("XDG_CACHE_HOME").value_or("~/.cache")) / "hone";
}

fs::path sibling_program(const std::string& name) {
  fs::path program = fs::read_symlink("/proc/self/exe").parent_path() / name;
  if (!fs::exists(program)) fail(Code::kNotFound, "{} is not installed", program.string());
  return program;
}

}  // namespace hone
