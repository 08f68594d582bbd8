#include "data/prepare/image_placer.h"

#include <ranges>

#include "common/base/limits.h"
#include "common/base/text.h"
#include "common/base/zip.h"
#include "common/spec/resolve.h"
#include "common/tasks/task.h"

namespace hone::data {

ImagePlacer::ImagePlacer(const internal::Task& task, const arch::Vision& vision, Json settings,
                         std::int64_t max_length)
    : vision_(vision),
      max_length_(max_length),
      processor_(std::async(std::launch::deferred,
                            [this, settings = std::move(settings)] {
                              try {
                                return ImageProcessor(settings, vision_);
                              } catch (const Error& error) {
                                // It is no one row's fault.
                                fail(Code::kFailedPrecondition, "{}", error.what());
                              }
                            })),
      writer_(images_path(task.output_dir())) {
  if (const auto folder = find_input(task, spec::kImagesKey)) add_uploads(*folder);
}

void ImagePlacer::add_uploads(const fs::path& folder) {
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

void ImagePlacer::load(RowImage& image, const std::string& file_sha256) const {
  if (const std::string& path = image.reference.path; !path.empty()) {
    has_read_a_path_ = true;
    auto found = uploads_.find(file_sha256 + "/" + path);
    if (found == uploads_.end()) found = uploads_.find(path);
    if (found == uploads_.end())
      refuse(
          "there is no such JPEG, PNG or WebP; paths start from image_folder, or else the data "
          "file's folder");
    image.uploaded = found->second;
  }
  if (std::ssize(image.bytes()) > limits::kImageBytes)
    refuse("it is larger than {}", format_bytes(limits::kImageBytes));
  image.size = decode_image(image.bytes()).size;
  processor_.get().check(image.size);
  image.sha256 = sha256(image.bytes());
  image.tokens = std::ssize(vision_.token_rows(image.size));
  image.tiles = vision_.tiles_of(image.size);
}

// Rows of token ids may come as a processor wrote them, with all of each image's tokens.
TokenizedRow ImagePlacer::expanded(const TokenizedRow& example,
                                   const std::vector<RowImage>& images) const {
  const bool has_all_tokens =
      std::ranges::count(example.ids, vision_.image_token) > std::ssize(images);
  TokenizedRow result;
  std::int32_t number = 0;
  for (std::size_t at = 0; at < example.ids.size();) {
    if (example.ids[at] != vision_.image_token) {
      result.ids.push_back(example.ids[at]);
      result.labels.push_back(example.labels[at++]);
      continue;
    }
    const std::int64_t start = std::ssize(result.ids);
    const std::int64_t tokens = images[number].tokens;
    const auto run = std::span(example.ids).subspan(at) | std::views::take(tokens);
    if (has_all_tokens && std::ranges::count(run, vision_.image_token) != tokens)
      refuse("the {} tokens of its image {} do not follow each other", tokens, number + 1);
    if (start < max_length_ && start + tokens > max_length_) {
      refuse("max_length {} falls within the {} tokens of its image {}; raise it to {} or more",
             max_length_, tokens, number + 1, start + tokens + 1);
    }
    result.ids.resize(start + tokens, id_for_image(number++));
    result.labels.resize(start + tokens, kNoLabel);
    if (example.labels[at] == kNewSequence) result.labels[start] = kNewSequence;
    at += has_all_tokens ? tokens : 1;
  }
  return result;
}

void ImagePlacer::expand(EncodedRow& row, const std::string& file_sha256) const {
  std::int64_t tokens = 0;
  for (int number = 1; RowImage & image : row.images) {
    try {
      load(image, file_sha256);
    } catch (const Error& error) {
      const std::string& path = image.reference.path;
      fail(error.code(), "{}: {}", path.empty() ? fmt::format("image {}", number) : path,
           error.what());
    }
    tokens += image.tokens;
    ++number;
  }
  // Where a row became several examples, the earlier ones have only its first images.
  std::int64_t marks = 0;
  for (const TokenizedRow& example : row.examples)
    marks = std::max(marks, std::ranges::count(example.ids, vision_.image_token));
  if (marks != std::ssize(row.images) &&
      (marks != tokens || row.shape->kind != Shape::Kind::kTokenIds)) {
    refuse("it has {} and {}", counted(marks, fmt::format("{} placeholder", kImageMark)),
           counted(std::ssize(row.images), "image"));
  }
  for (TokenizedRow& example : row.examples) example = expanded(example, row.images);
}

void ImagePlacer::pack(EncodedRow& row) {
  for (RowImage& image : row.images)
    image.number = writer_.add({image.bytes(), image.size}, image.sha256);
  for (TokenizedRow& example : row.examples) {
    for (std::int32_t& id : example.ids) {
      if (is_image_id(id)) id = id_for_image(row.images[image_of(id)].number);
    }
  }
}

}  // namespace hone::data
