// Preloaded into a real program, this makes its disk fail. Variables choose how:
//
//   FAULT_KILL_AT=N    The process is killed at the Nth crash point. There is one just before and
//   one
//                      just after each sync and each rename.
//   FAULT_SYNCED=DIR   Each sync copies what it made durable to DIR: a file's bytes to INODE, and a
//                      folder's entries to INODE.list. That is all that a power cut is sure to
//                      leave.
//   FAULT_RULE=FILE    While the file says `full TEXT`, writes to paths that hold TEXT fail as on a
//   full
//                      disk. While it says `stuck TEXT`, they wait, and FILE.hit is created.
#include <dlfcn.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <string>

namespace {

namespace fs = std::filesystem;

template <class Function>
Function* original(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

fs::path path_of(int descriptor) {
  return fs::read_symlink("/proc/self/fd/" + std::to_string(descriptor));
}

void crash_point() {
  static std::atomic<int> count = 0;
  const char* chosen = std::getenv("FAULT_KILL_AT");
  if (chosen && std::to_string(++count) == chosen) ::raise(SIGKILL);
}

// The link keeps the number from being given to another file.
std::string pinned_inode(const fs::path& path, const fs::path& synced) {
  struct stat status{};
  ::stat(path.c_str(), &status);
  std::string inode = std::to_string(status.st_ino);
  std::error_code is_a_folder_or_pinned;
  fs::create_hard_link(path, synced / (inode + ".pin"), is_a_folder_or_pinned);
  return inode;
}

void record_sync(int descriptor, const fs::path& synced) {
  const fs::path path = path_of(descriptor);
  const fs::path copy = synced / pinned_inode(path, synced);
  std::string content;
  if (fs::is_directory(path)) {
    for (const auto& entry : fs::directory_iterator(path)) {
      content += pinned_inode(entry, synced) + (entry.is_directory() ? " folder " : " file ") +
                 entry.path().filename().string() + "\n";
    }
  } else {
    // Through the same descriptor: closing another would drop SQLite's locks.
    content.resize(fs::file_size(path));
    content.resize(std::max<ssize_t>(::pread(descriptor, content.data(), content.size(), 0), 0));
  }
  std::ofstream(copy.string() + (fs::is_directory(path) ? ".list" : ""), std::ios::binary)
      << content;
}

int sync_with_faults(const char* name, int descriptor) {
  crash_point();
  const int result = original<int(int)>(name)(descriptor);
  if (const char* synced = std::getenv("FAULT_SYNCED")) record_sync(descriptor, synced);
  crash_point();
  return result;
}

ssize_t write_with_faults(int descriptor, const void* bytes, size_t size, off_t offset) {
  for (const char* rule = std::getenv("FAULT_RULE"); rule; ::usleep(10'000)) {
    std::string kind;
    std::string text;
    if (!(std::ifstream(rule) >> kind >> text) ||
        path_of(descriptor).string().find(text) == std::string::npos)
      break;
    if (kind == "full") {
      errno = ENOSPC;
      return -1;
    }
    std::ofstream(std::string(rule) + ".hit").flush();
  }
  return original<ssize_t(int, const void*, size_t, off_t)>("pwrite")(descriptor, bytes, size,
                                                                      offset);
}

}  // namespace

extern "C" {

int fsync(int descriptor) { return sync_with_faults("fsync", descriptor); }
int fdatasync(int descriptor) { return sync_with_faults("fdatasync", descriptor); }

int rename(const char* from, const char* to) noexcept {
  crash_point();
  const int result = original<int(const char*, const char*)>("rename")(from, to);
  crash_point();
  return result;
}

ssize_t pwrite(int descriptor, const void* bytes, size_t size, off_t offset) {
  return write_with_faults(descriptor, bytes, size, offset);
}
ssize_t pwrite64(int descriptor, const void* bytes, size_t size, off_t offset) {
  return write_with_faults(descriptor, bytes, size, offset);
}
}
