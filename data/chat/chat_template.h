#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "data/bridge/bridge.h"
#include "data/rows/conversation.h"

namespace hone::data {

// The Jinja texts by name that the key `chat_template` stands for: the default one, or for `none`
// none.
std::map<std::string, std::string> chosen_templates(const std::string& name_or_text);

// The same template, for which the variable has that value whatever it is given.
std::string with_variable(const std::string& source, const std::string& name,
                          const std::string& value);

// The same template, made to take the parts of a message that transformers' processors give it.
std::string taking_image_parts(const std::string& source, const std::string& mark);

// A Jinja chat template that renders as it does in transformers. It learns from sample
// conversations in which form the template reads content, reasoning, arguments and results. One
// that computes for longer than limits::kTemplateSeconds ends the process with SIGXCPU. Safe to
// share between threads.
class ChatTemplate {
 public:
  // A conversation, ready to be rendered up to any message. The template must outlive it.
  class Chat {
   public:
    Chat(const ChatTemplate& owner, const Conversation& conversation);
    std::string render(std::size_t count, bool add_generation_prompt) const;

   private:
    const ChatTemplate& owner_;
    std::shared_ptr<HoneChat> handle_;
  };

  // Every render sees `variables`, and `now`, in seconds since 1970, as the time.
  // With `sees_images`, their marks in a text become parts of their own.
  ChatTemplate(const std::string& source, const Json& variables, std::int64_t now,
               bool sees_images);

  bool mentions(const std::string& name) const { return source_.find(name) != std::string::npos; }

  // What the template writes before and after a lone question that is to be answered.
  const std::string& prompt_prefix() const { return prompt_prefix_; }
  const std::string& prompt_suffix() const { return prompt_suffix_; }
  // The part of that suffix which add_generation_prompt adds; it may be empty.
  const std::string& generation_prompt() const { return generation_prompt_; }
  // What it writes after the text of a conversation's last answer.
  const std::string& answer_suffix() const { return answer_suffix_; }
  // What it writes from an earlier answer up to the next question.
  const std::string& between_turns() const { return between_turns_; }
  // What it writes from the last argument of a call that ends a conversation; empty if it has no
  // calls.
  const std::string& call_suffix() const { return call_suffix_; }

 private:
  enum class Arguments { kObject, kText, kAsGiven };

  void study_turns();
  void study_reasoning();
  void study_tools();
  // Empty if the template fails.
  std::string try_render(const Conversation& conversation, std::size_t count) const;
  // `structured` is the list or the object that a tool's result was given as, if any.
  Json as_read(Json message, const Json* structured) const;

  bool writes_images(const Json& content) const;

  std::string source_;
  std::shared_ptr<HoneTemplate> handle_;
  bool sees_images_;
  bool wants_parts_ = false;
  // It reads reasoning only from a part of the content.
  bool wants_reasoning_part_ = false;
  Arguments arguments_ = Arguments::kObject;
  // As a tool's result.
  bool takes_lists_ = false;
  bool takes_objects_ = false;
  std::string prompt_prefix_;
  std::string prompt_suffix_;
  std::string generation_prompt_;
  std::string answer_suffix_;
  std::string between_turns_;
  std::string call_suffix_;
};

}  // namespace hone::data
