#include "data/images/decode.h"

// jpeglib.h needs it first.
#include <absl/cleanup/cleanup.h>
#include <jerror.h>
#include <jpeglib.h>
#include <libexif/exif-data.h>
#include <png.h>
#include <webp/demux.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <memory>
#include <mutex>

#include "common/base/error.h"
#include "common/base/limits.h"

namespace hone::data {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kExifOpening = "Exif\0\0"sv;

// Decoding may take 11 bytes a pixel, so the threads of a process take larger images in turn.
constexpr std::int64_t kLargePixels = 16'000'000;

std::unique_lock<std::mutex> turn_for(ImageSize size) {
  static std::mutex mutex;
  return size.height * size.width > kLargePixels ? std::unique_lock(mutex)
                                                 : std::unique_lock<std::mutex>();
}

struct Stored {
  explicit Stored(ImageSize size) : turn(turn_for(size)), image(size) {}

  std::unique_lock<std::mutex> turn;
  Image image;
  std::string exif;
};

const unsigned char* start_of(std::string_view bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}

[[noreturn]] void refuse_jpeg(j_common_ptr state) {
  std::array<char, JMSG_LENGTH_MAX> text{};
  state->err->format_message(state, text.data());
  refuse("the JPEG cannot be read: {}", text.data());
}

Stored decode_jpeg(std::string_view bytes) {
  jpeg_error_mgr errors;
  jpeg_decompress_struct jpeg{};
  jpeg.err = jpeg_std_error(&errors);
  errors.error_exit = refuse_jpeg;
  // Pillow, too, passes over every other warning.
  errors.emit_message = [](j_common_ptr state, int) {
    if (state->err->msg_code == JWRN_JPEG_EOF) refuse_jpeg(state);
  };
  jpeg_create_decompress(&jpeg);
  const absl::Cleanup destroy = [&] { jpeg_destroy_decompress(&jpeg); };
  jpeg_mem_src(&jpeg, start_of(bytes), bytes.size());
  jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xffff);
  jpeg_read_header(&jpeg, TRUE);

  Stored stored({jpeg.image_height, jpeg.image_width});
  for (const auto* marker = jpeg.marker_list; marker && stored.exif.empty();
       marker = marker->next) {
    const std::string_view content(reinterpret_cast<const char*>(marker->data),
                                   marker->data_length);
    if (content.starts_with(kExifOpening)) stored.exif = content;
  }
  const bool has_inks = jpeg.num_components == 4;
  jpeg.out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
  jpeg_start_decompress(&jpeg);
  const std::size_t width = jpeg.image_width;
  std::vector<JSAMPLE> inks(4 * width);
  for (std::int64_t y = 0; y < jpeg.image_height; ++y) {
    std::uint8_t* pixels = stored.image.at(y);
    JSAMPROW row = has_inks ? inks.data() : pixels;
    jpeg_read_scanlines(&jpeg, &row, 1);
    // The inks are stored inverted, as Adobe's programs write them.
    for (std::size_t i = 0; has_inks && i < 3 * width; ++i)
      pixels[i] = (inks[i / 3 * 4 + i % 3] * inks[i / 3 * 4 + 3] + 127) / 255;
  }
  return stored;
}

Stored decode_png(std::string_view bytes) {
  png_structp png = png_create_read_struct(
      PNG_LIBPNG_VER_STRING, nullptr,
      [](png_structp, const char* text) { refuse("the PNG cannot be read: {}", text); },
      [](png_structp, const char*) {});
  png_infop info = png_create_info_struct(png);
  const absl::Cleanup destroy = [&] { png_destroy_read_struct(&png, &info, nullptr); };
  png_set_read_fn(png, &bytes, [](png_structp from, png_bytep to, std::size_t count) {
    auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(from));
    if (count > rest.size()) png_error(from, "it is cut short");
    std::memcpy(to, rest.data(), count);
    rest.remove_prefix(count);
  });
  png_read_info(png, info);
  Stored stored({png_get_image_height(png, info), png_get_image_width(png, info)});
  // Pillow clips grey of 16 bits to 8, and scales only colour.
  const bool clips =
      png_get_bit_depth(png, info) == 16 && png_get_color_type(png, info) == PNG_COLOR_TYPE_GRAY;
  png_set_expand(png);
  png_set_strip_alpha(png);
  if (!clips) png_set_strip_16(png);
  if (!clips) png_set_gray_to_rgb(png);
  png_set_interlace_handling(png);
  png_read_update_info(png, info);
  std::vector<png_bytep> rows(stored.image.size.height);
  for (std::int64_t y = 0; png_bytep & row : rows) row = stored.image.at(y++);
  png_read_image(png, rows.data());
  png_read_end(png, info);
  for (png_bytep row : rows) {
    for (std::int64_t x = stored.image.size.width; clips && x-- > 0;)
      std::memset(row + 3 * x, row[2 * x] > 0 ? 255 : row[2 * x + 1], 3);
  }
  png_uint_32 size = 0;
  if (png_bytep exif = nullptr; png_get_eXIf_1(png, info, &size, &exif))
    stored.exif.assign(exif, exif + size);
  return stored;
}

Stored decode_webp(std::string_view bytes) {
  const WebPData data{start_of(bytes), bytes.size()};
  const std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> chunks(WebPDemux(&data),
                                                                    WebPDemuxDelete);
  if (!chunks) refuse("the WebP is cut short or damaged");
  Stored stored({WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_HEIGHT),
                 WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_WIDTH)});
  const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> frames(
      WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  std::uint8_t* rgba = nullptr;
  if (int time = 0; !frames || !WebPAnimDecoderGetNext(frames.get(), &rgba, &time))
    refuse("the WebP is damaged");
  for (std::size_t i = 0; i < stored.image.rgb.size(); ++i)
    stored.image.rgb[i] = rgba[i / 3 * 4 + i % 3];
  if (WebPChunkIterator exif; WebPDemuxGetChunk(chunks.get(), "EXIF", 1, &exif))
    stored.exif.assign(exif.chunk.bytes, exif.chunk.bytes + exif.chunk.size);
  return stored;
}

auto decoder_for(std::string_view bytes) -> Stored (*)(std::string_view) {
  if (bytes.starts_with("\xff\xd8\xff")) return decode_jpeg;
  if (bytes.starts_with("\x89PNG\r\n")) return decode_png;
  const bool is_webp = bytes.size() >= kImageSignatureBytes && bytes.starts_with("RIFF") &&
                       bytes.substr(8, 4) == "WEBP";
  return is_webp ? decode_webp : nullptr;
}

int orientation_in(std::string exif) {
  if (!exif.starts_with(kExifOpening)) exif.insert(0, kExifOpening);
  const std::unique_ptr<ExifData, void (*)(ExifData*)> data(
      exif_data_new_from_data(start_of(exif), exif.size()), exif_data_unref);
  const ExifEntry* entry =
      data ? exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (!entry || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  return exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
}

Image upright(Image stored, int orientation) {
  if (orientation < 2 || orientation > 8) return stored;
  const auto [height, width] = stored.size;
  const bool swaps = orientation >= 5;
  const bool from_right = orientation % 4 == (swaps ? 0 : 2) || orientation % 4 == 3;
  const bool from_bottom = orientation % 4 == (swaps ? 2 : 0) || orientation % 4 == 3;
  Image turned(swaps ? ImageSize{width, height} : stored.size);
  for (std::int64_t y = 0; y < height; ++y) {
    for (std::int64_t x = 0; x < width; ++x) {
      std::memcpy(swaps ? turned.at(x, y) : turned.at(y, x),
                  stored.at(from_bottom ? height - 1 - y : y, from_right ? width - 1 - x : x), 3);
    }
  }
  return turned;
}

}  // namespace

Image::Image(ImageSize extent) : size(extent) {
  if (size.height * size.width > limits::kImagePixels)
    refuse("{} × {} pixels are more than the limit of {}", size.width, size.height,
           limits::kImagePixels);
  rgb.resize(3 * size.height * size.width);
}

bool is_image(std::string_view bytes) { return decoder_for(bytes) != nullptr; }

Image decode_image(std::string_view bytes) {
  if (!is_image(bytes)) refuse("it is not a JPEG, a PNG or a WebP");
  Stored stored = decoder_for(bytes)(bytes);
  return upright(std::move(stored.image), stored.exif.empty() ? 1 : orientation_in(stored.exif));
}

}  // namespace hone::data
