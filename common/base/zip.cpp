#include "common/base/zip.h"

#include <minizip/unzip.h>
#include <minizip/zip.h>

#include <array>
#include <climits>
#include <memory>

#include "common/base/error.h"

namespace hone {

std::map<std::string, std::string_view> zip_entries(const fs::path& path, std::string_view bytes) {
  const std::unique_ptr<void, int (*)(unzFile)> zip(unzOpen64(path.c_str()), unzClose);
  if (!zip) refuse("its zip archive is cut short or damaged");
  std::map<std::string, std::string_view> entries;
  for (int next = unzGoToFirstFile(zip.get()); next == UNZ_OK; next = unzGoToNextFile(zip.get())) {
    unz_file_info64 info;
    std::array<char, PATH_MAX + 1> name{};
    if (unzGetCurrentFileInfo64(zip.get(), &info, name.data(), PATH_MAX, nullptr, 0, nullptr, 0) !=
            UNZ_OK ||
        unzOpenCurrentFile2(zip.get(), nullptr, nullptr, /*raw=*/1) != UNZ_OK) {
      refuse("its zip archive is damaged");
    }
    const std::uint64_t start = unzGetCurrentFileZStreamPos64(zip.get());
    if (info.compression_method != 0)
      refuse("its zip archive is compressed, and Hone reads only entries that are stored");
    if (start > bytes.size()) refuse("its zip archive is damaged");
    entries.emplace(name.data(), bytes.substr(start, info.uncompressed_size));
  }
  return entries;
}

void write_zip(const fs::path& path, const std::map<std::string, fs::path>& files) {
  const auto check = [&](bool went_well) {
    if (!went_well) fail_with_errno("cannot write " + path.string());
  };
  const auto close = [](zipFile open) { return zipClose(open, nullptr); };
  std::unique_ptr<void, decltype(close)> zip(zipOpen64(path.c_str(), APPEND_STATUS_CREATE));
  check(zip != nullptr);
  const zip_fileinfo undated{.tmz_date = {.tm_mday = 1, .tm_year = 1980}};
  for (const auto& [name, source] : files) {
    const std::string content = read_file(source);
    check(zipOpenNewFileInZip64(zip.get(), name.c_str(), &undated, nullptr, 0, nullptr, 0, nullptr,
                                /*method=*/0, /*level=*/0, /*zip64=*/1) == ZIP_OK &&
          zipWriteInFileInZip(zip.get(), content.data(), content.size()) == ZIP_OK &&
          zipCloseFileInZip(zip.get()) == ZIP_OK);
  }
  check(close(zip.release()) == ZIP_OK);
}

}  // namespace hone
