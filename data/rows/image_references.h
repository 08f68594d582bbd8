// The ways in which a row names its images.
#pragma once

#include <string>
#include <vector>

#include "data/rows/row_form.h"

namespace hone::data {

// In a row's text, the place of an image.
inline constexpr std::string_view kImageMark = "<image>";

// What that text becomes in a row whose parts give all of its images their places, until it is
// tokenised. U+FDD0 is no character.
inline constexpr std::string_view kEscapedImageMark = "<\uFDD0image>";

// It has one of the two.
struct ImageReference {
  std::string path;
  // The file itself.
  std::string bytes;
};

// Takes the images out of a row, in their order, and leaves a mark and a line feed for each that
// was a part of a message. Refuses a web address.
std::vector<ImageReference> take_images(Row& row);

bool has_image_mark(const Json& fields);

// The reverse, for a template: a message's text as parts, some of them images.
Json as_parts(std::string_view text);
// What any template shows of such a text in one piece.
std::string_view last_text_in(std::string_view text);

}  // namespace hone::data
