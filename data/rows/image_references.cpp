#include "data/rows/image_references.h"

#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>

#include <deque>
#include <set>

#include "common/base/text.h"

namespace hone::data {
namespace {

ImageReference from_base64(std::string_view text) {
  ImageReference image;
  if (!absl::Base64Unescape({text.data(), text.size()}, &image.bytes) || image.bytes.empty())
    refuse("an image's data is not Base64");
  return image;
}

ImageReference from_text(const std::string& text) {
  if (absl::StartsWithIgnoreCase(text, "data:"))
    return from_base64(std::string_view(text).substr(text.find(',') + 1));
  if (text.starts_with("file://")) return {text.substr(std::string_view("file://").size())};
  if (text.find("://") != std::string::npos)
    refuse("{:.200} is a web address, which Hone does not fetch; download it, and give its path",
           text);
  if (text.empty()) refuse("an image's path is empty");
  return {text};
}

// Parquet's bytes arrive as `base64`, and the library datasets puts them under `bytes`.
std::optional<ImageReference> find_reference(const Json& value) {
  if (value.is_string()) return from_text(value);
  for (const std::string key : {"bytes", "base64", "image", "image_url", "url", "path"}) {
    if (!value.contains(key) || value[key].is_null()) continue;
    const bool is_base64 = value[key].is_string() && (key == "bytes" || key == "base64");
    return is_base64 ? from_base64(value[key].get_ref<const std::string&>())
                     : find_reference(value[key]);
  }
  return std::nullopt;
}

bool is_image_part(const Json& part) {
  const Json type = part.is_object() ? part.value("type", Json()) : Json();
  return type == "image" || type == "image_url" || type == "input_image";
}

std::deque<ImageReference> take_listed(Json& fields) {
  // As Python and pandas write a missing value.
  static const std::set<std::string> kMissing = {"", "None", "none", "nan"};
  std::deque<ImageReference> listed;
  for (const char* name : {"image", "images"}) {
    if (!fields.contains(name)) continue;
    Json list = unquoted(std::move(fields[name]));
    fields.erase(name);
    if (!list.is_array()) list = Json::array({std::move(list)});
    if (!listed.empty() && !list.empty()) refuse("it has both image and images; keep one");
    for (const Json& item : list) {
      if (item.is_string() && kMissing.contains(item.get_ref<const std::string&>())) continue;
      std::optional<ImageReference> image = find_reference(item);
      if (!image) refuse("{} must hold paths, data URLs or bytes, got {}", name, item.type_name());
      listed.push_back(*std::move(image));
    }
  }
  return listed;
}

void replace_in_texts(Json& value,
                      const std::vector<std::pair<std::string, std::string>>& changes) {
  if (value.is_string()) absl::StrReplaceAll(changes, value.get_ptr<std::string*>());
  if (!value.is_structured()) return;
  for (Json& inner : value) replace_in_texts(inner, changes);
}

}  // namespace

bool has_image_mark(const Json& fields) {
  if (fields.is_string())
    return fields.get_ref<const std::string&>().find(kImageMark) != std::string::npos;
  return fields.is_structured() && std::any_of(fields.begin(), fields.end(), has_image_mark);
}

std::vector<ImageReference> take_images(Row& row) {
  constexpr const char* kPartMark = "<\uFDD1image>";
  std::deque<ImageReference> listed = take_listed(row.fields);
  std::vector<ImageReference> images;
  const auto take_from = [&](Json& parts) {
    for (Json& part : parts) {
      if (!is_image_part(part)) continue;
      if (std::optional<ImageReference> own = find_reference(part)) {
        images.push_back(*std::move(own));
      } else {
        if (listed.empty()) refuse("it has more parts of the type image than images");
        images.push_back(std::move(listed.front()));
        listed.pop_front();
      }
      part = {{"type", "text"}, {"text", fmt::format("{}\n", kPartMark)}};
    }
  };
  for (const std::string& name : row.shape->required) {
    if (!row.fields.contains(name)) continue;
    Json& messages = row.fields[name];
    if (name == "messages" || name == "conversations") messages = unquoted(std::move(messages));
    if (!messages.is_array()) continue;
    for (Json& message : messages) {
      for (Json& value : message) {
        if (value.is_array()) take_from(value);
      }
    }
  }
  if (!images.empty()) {
    const std::string mark(kImageMark);
    replace_in_texts(row.fields, {{kPartMark, mark},
                                  {mark, listed.empty() ? std::string(kEscapedImageMark) : mark}});
  }
  std::ranges::move(listed, std::back_inserter(images));
  return images;
}

Json as_parts(std::string_view text) {
  Json parts = Json::array();
  for (std::size_t mark = 0; (mark = text.find(kImageMark)) != std::string_view::npos;) {
    std::string_view before = text.substr(0, mark);
    text.remove_prefix(mark + kImageMark.size());
    // The template puts its own line feed beside an image.
    if (text.starts_with('\n')) {
      text.remove_prefix(1);
    } else if (before.ends_with('\n')) {
      before.remove_suffix(1);
    }
    if (!before.empty()) parts.push_back({{"type", "text"}, {"text", before}});
    parts.push_back({{"type", "image"}});
  }
  if (!text.empty() || parts.empty()) parts.push_back({{"type", "text"}, {"text", text}});
  return parts;
}

std::string_view last_text_in(std::string_view text) {
  while ((text = stripped(text)).ends_with(kImageMark)) text.remove_suffix(kImageMark.size());
  const std::size_t mark = text.rfind(kImageMark);
  return mark == std::string_view::npos ? text : stripped(text.substr(mark + kImageMark.size()));
}

}  // namespace hone::data
