#pragma once

#include <sys/resource.h>

#include <cstdint>

namespace hone::server {

// Lets this process have as many files and connections open as it may, and says how many that is.
inline std::int64_t raise_file_limit() {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
  return static_cast<std::int64_t>(files.rlim_cur);
}

}  // namespace hone::server
