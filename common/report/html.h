#pragma once

#include <absl/strings/str_replace.h>
#include <fmt/format.h>

#include <string>
#include <vector>

namespace hone::report {

// Markup that may go into a page as it is. Text becomes markup only by being escaped.
class Html {
 public:
  using Attributes = std::vector<std::pair<const char*, std::string>>;

  Html() = default;
  Html(const std::string& text)
      : markup_(absl::StrReplaceAll(
            text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}})) {}
  Html(const char* text) : Html(std::string(text)) {}

  static Html element(const char* name, const Attributes& attributes, const Html& content = {}) {
    Html html;
    html.markup_ = fmt::format("<{}", name);
    for (const auto& [key, value] : attributes)
      html.markup_ += fmt::format(" {}=\"{}\"", key, Html(value).markup_);
    html.markup_ += fmt::format(">{}</{}>", content.markup_, name);
    return html;
  }

  Html& operator+=(const Html& more) {
    markup_ += more.markup_;
    return *this;
  }
  friend Html operator+(Html first, const Html& second) { return first += second; }

  const std::string& markup() const { return markup_; }

 private:
  std::string markup_;
};

inline Html tag(const char* name, const Html& content) { return Html::element(name, {}, content); }

}  // namespace hone::report
