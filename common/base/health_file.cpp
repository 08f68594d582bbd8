#include "common/base/health_file.h"

#include <sys/stat.h>

#include <chrono>

#include "common/base/error.h"

namespace hone {
namespace {

constexpr const char* kFile = "pulse";
constexpr std::chrono::seconds kLongestPause{60};

}  // namespace

HealthFile::HealthFile(const fs::path& folder) : file_(File::for_writing(folder / kFile)) {
  file_.lock({});
  beat();
}

void HealthFile::beat() const { ::futimens(file_.descriptor(), nullptr); }

void HealthFile::check(const fs::path& folder) {
  const fs::path path = folder / kFile;
  if (!fs::exists(path) || File::for_reading(path).try_lock(File::Lock::kShared)) {
    fail(Code::kUnavailable, "nothing is running in {}", folder.string());
  }
  if (fs::file_time_type::clock::now() - fs::last_write_time(path) > kLongestPause) {
    fail(Code::kUnavailable, "the program in {} has hung for over {} s", folder.string(),
         kLongestPause.count());
  }
}

}  // namespace hone
