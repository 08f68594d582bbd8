// The input is an image, or an archive of images.
#include "common/base/zip.h"
#include "data/images/decode.h"
#include "tests/fuzz/fuzzer.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  return hone::fuzz(data, size, [](std::string_view bytes) {
    if (hone::data::is_image(bytes)) {
      hone::data::decode_image(bytes);
    } else {
      hone::zip_entries(hone::put_file("images.zip", bytes), bytes);
    }
  });
}
