// Each target may refuse its input with an Error that blames it. Any other end is a fault.
#pragma once

#include <cstdint>
#include <fstream>

#include "common/base/error.h"
#include "common/base/files.h"

namespace hone {

// Returns the file's path, in a folder that lasts as long as the process.
inline fs::path put_file(const std::string& name, std::string_view bytes) {
  static const TemporaryFolder kFolder("/dev/shm");
  std::ofstream(kFolder.path() / name, std::ios::binary) << bytes;
  return kFolder.path() / name;
}

// What comes before the first zero byte, and what after it.
inline std::pair<std::string, std::string> split_in_two(std::string_view bytes) {
  const std::size_t zero = std::min(bytes.find('\0'), bytes.size());
  return {std::string(bytes.substr(0, zero)),
          std::string(bytes.substr(std::min(zero + 1, bytes.size())))};
}

template <class Parse>
int fuzz(const std::uint8_t* data, std::size_t size, const Parse& parse) {
  try {
    parse(bytes_of(std::span(data, size)));
  } catch (const Error& error) {
    if (error.code() == Code::kInternal) throw;
  }
  return 0;
}

}  // namespace hone
