#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "common/json.h"
#include "data/bridge/bridge.h"

namespace hone::data {

// The Jinja text that the key `chat_template` stands for; nothing for `none`.
std::optional<std::string> template_source(const std::string& name_or_text);

// The same template, made to take the parts of a message that transformers' processors give it.
std::string taking_image_parts(const std::string& source);

// A Jinja chat template that renders as it does in transformers. Safe to share between threads.
class ChatTemplate {
 public:
  // A conversation, ready to be rendered up to any message. The template must outlive it.
  class Chat {
   public:
    // Messages have string content, which is converted if the template reads only lists of parts.
    Chat(const ChatTemplate& owner, std::span<const Json> messages, const Json& row_variables);
    std::string render(std::size_t count, bool add_generation_prompt) const;

   private:
    const ChatTemplate& owner_;
    std::shared_ptr<HoneChat> handle_;
  };

  // Every render sees `variables`, and `now`, in seconds since 1970, as the time.
  // With `sees_images`, their marks in a text become parts of their own.
  ChatTemplate(const std::string& source, Json variables, std::int64_t now, bool sees_images);

  // What the template writes after the text of a conversation's last answer.
  const std::string& answer_suffix() const { return answer_suffix_; }

 private:
  std::shared_ptr<HoneTemplate> handle_;
  Json variables_;
  bool sees_images_;
  bool wants_parts_ = false;
  std::string answer_suffix_;
};

}  // namespace hone::data
