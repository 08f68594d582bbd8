// ZIP archives without compression, whose entries can be read in place.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "common/base/files.h"

namespace hone {

// `bytes` is the content of the file at `path`. Refuses a damaged or compressed archive.
std::map<std::string, std::string_view> zip_entries(const fs::path& path, std::string_view bytes);

// Of files by their names in the archive. The same files always give the same bytes.
void write_zip(const fs::path& path, const std::map<std::string, fs::path>& files);

}  // namespace hone
