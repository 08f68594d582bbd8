#include "data/images/loader.h"

#include <ranges>

#include "common/base/limits.h"
#include "common/base/text.h"
#include "common/base/zip.h"
#include "common/spec/resolve.h"
#include "common/tasks/task.h"

namespace hone::data {

ImageLoader::ImageLoader(const arch::Vision& vision, Json settings,
                         const std::optional<fs::path>& uploads)
    : processor_(std::async(std::launch::deferred, [vision, settings = std::move(settings)] {
        try {
          return ImageProcessor(settings, vision);
        } catch (const Error& error) {
          // It is no one row's fault.
          fail(Code::kFailedPrecondition, "{}", error.what());
        }
      })) {
  if (uploads) add_uploads(*uploads);
}

void ImageLoader::add_uploads(const fs::path& folder) {
  for (const std::string& name : list_files(folder)) {
    const std::string_view bytes = files_.emplace_back(folder / name).bytes();
    try {
      if (name.ends_with(".zip")) uploads_.merge(zip_entries(folder / name, bytes));
    } catch (const Error& error) {
      refuse("{}/{}: {}", spec::kImagesKey, name, error.what());
    }
    uploads_.emplace(name, bytes);
  }
}

void ImageLoader::load(RowImage& image, std::string_view file_sha256) const {
  if (const std::string& path = image.reference.path; !path.empty()) {
    has_read_a_path_ = true;
    auto found = uploads_.find(fmt::format("{}/{}", file_sha256, path));
    if (found == uploads_.end()) found = uploads_.find(path);
    if (found == uploads_.end())
      refuse(
          "there is no such JPEG, PNG or WebP; paths start from image_folder, or else the data "
          "file's folder");
    image.uploaded = found->second;
  }
  if (std::ssize(image.bytes()) > limits::kImageBytes)
    refuse("it is larger than {}", format_bytes(limits::kImageBytes));
  const ImageSize size = decode_image(image.bytes()).size;
  image.layout = processor_.get().layout_of(size);
  image.sha256 = sha256(image.bytes());
}

std::vector<RowImage> ImageLoader::load(std::vector<ImageReference> references,
                                        std::string_view file_sha256) const {
  std::vector<RowImage> images;
  for (ImageReference& reference : references) {
    was_asked_ = true;
    RowImage& image = images.emplace_back(std::move(reference));
    try {
      load(image, file_sha256);
    } catch (const Error& error) {
      const std::string& path = image.reference.path;
      fail(error.code(), "{}: {}", path.empty() ? fmt::format("image {}", images.size()) : path,
           error.what());
    }
  }
  return images;
}

}  // namespace hone::data
