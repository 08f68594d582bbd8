#pragma once

#include <deque>
#include <future>

#include "data/examples/row_tokenizer.h"
#include "data/images/pack.h"
#include "data/images/processor.h"
#include "hone/internal/task.pb.h"

namespace hone::data {

// Checks the images of encoded rows, gives each its tokens, and packs them into a preparation's
// output folder.
class ImagePlacer {
 public:
  ImagePlacer(const internal::Task& task, const arch::Vision& vision, Json settings,
              std::int64_t max_length);

  // Any thread may call it. It refuses a bad image, without saying where the row is. `file_sha256`
  // is that of the row's file, if it has one.
  void expand(EncodedRow& row, const std::string& file_sha256) const;
  // For each row that is used, in their order and on one thread; and then once.
  void pack(EncodedRow& row);
  void finish() { writer_.finish(); }

  bool has_read_a_path() const { return has_read_a_path_; }

 private:
  void add_uploads(const fs::path& folder);
  void load(RowImage& image, const std::string& file_sha256) const;
  TokenizedRow expanded(const TokenizedRow& example, const std::vector<RowImage>& images) const;

  arch::Vision vision_;
  std::int64_t max_length_;
  // Made for the first image.
  std::shared_future<ImageProcessor> processor_;
  std::deque<MappedFile> files_;
  std::map<std::string, std::string_view> uploads_;
  mutable std::atomic<bool> has_read_a_path_ = false;
  ImagePackWriter writer_;
};

}  // namespace hone::data
