#include "data/rows/shapes.h"

#include <algorithm>

#include "common/base/text.h"

namespace hone::data {
namespace {

using Kind = Shape::Kind;
using Names = std::vector<std::string>;

Names joined(Names names, const Names& more) {
  names.insert(names.end(), more.begin(), more.end());
  return names;
}

Names beside_chats() {
  return {"system", "system_prompt", "tools", "functions", "documents", "chat_template_kwargs"};
}

std::vector<Shape> sft_shapes(const std::string& text_field, bool text_is_named) {
  const Names of_chats = beside_chats();
  const Names of_questions = joined(of_chats, {"context"});
  const Names of_alpaca = joined(of_questions, {"input", "history"});
  std::vector<Shape> shapes = {
      {Kind::kTokenIds,
       "token ids",
       {"input_ids"},
       {"labels", "attention_mask", "completion_mask", "assistant_masks", "seq_lengths"}},
      {Kind::kMessages, "messages", {"messages"}, of_chats},
      {Kind::kShareGpt, "ShareGPT", {"conversations"}, of_chats},
      {Kind::kCompletion, "prompt and completion", {"prompt", "completion"}, of_questions},
      {Kind::kAlpaca, "Alpaca", {"instruction", "output"}, of_alpaca},
      {Kind::kQuestion, "question and answer", {"question", "answer"}, of_questions},
      {Kind::kAlpaca, "Dolly", {"instruction", "response"}, of_alpaca},
      {Kind::kQuestion, "OpenOrca", {"question", "response"}, of_questions}};
  // A field that the job names goes before the shapes that TRL does not read.
  shapes.insert(
      text_is_named ? std::ranges::find(shapes, Kind::kAlpaca, &Shape::kind) : shapes.end(),
      {Kind::kText, "text", {text_field}, {}});
  return shapes;
}

// Those that the job names go before all others.
void add_pairs(const v1::JobSpec& spec, std::vector<Shape>& shapes) {
  shapes.insert(shapes.end() - 1, {{Kind::kTranslation, "translation", {"translation"}, {}},
                                   {Kind::kPair, "source and target", {"source", "target"}, {}}});
  if (spec.has_source_lang() && spec.has_target_lang()) {
    const Names sources = names_of_language(spec.source_lang());
    const Names targets = names_of_language(spec.target_lang());
    for (const Names& pair :
         {Names{sources.back(), targets.back()}, {sources.front(), targets.front()}}) {
      if (pair.front() != pair.back())
        shapes.insert(shapes.begin(), {Kind::kPair, "translation", pair, {}});
    }
  }
  if (spec.has_text_column()) {
    shapes.insert(shapes.begin(),
                  {Kind::kPair,
                   "text and summary",
                   {plain_name(spec.text_column()), plain_name(spec.summary_column())},
                   {}});
  }
}

// Any of the fields in which the shapes above ask.
Names asking() {
  return joined(beside_chats(), {"prompt", "messages", "conversations", "instruction", "question",
                                 "input", "context", "history"});
}

std::vector<Shape> preference_shapes(const Names& more) {
  const Names optional = joined(asking(), more);
  return {{Kind::kPreference, "chosen and rejected", {"chosen", "rejected"}, optional},
          {Kind::kPreference,
           "chosen and rejected",
           {"chosen_response", "rejected_response"},
           optional},
          {Kind::kPreference,
           "OpenAI's preferences",
           {"preferred_output", "non_preferred_output"},
           optional},
          {Kind::kPreference,
           "token ids",
           {"chosen_ids", "rejected_ids"},
           joined({"prompt_ids"}, more)}};
}

std::vector<Shape> verdict_shapes() {
  std::vector<Shape> shapes = preference_shapes({});
  for (const char* label : {"label", "kto_tag"}) {
    for (const char* answer : {"completion", "output", "response", "answer"})
      shapes.push_back({Kind::kVerdict, "completion and label", {answer, label}, asking()});
    shapes.push_back({Kind::kVerdict, "token ids", {"completion_ids", label}, {"prompt_ids"}});
    for (const char* chat : {"messages", "conversations"})
      shapes.push_back({Kind::kVerdict, "messages and label", {chat, label}, beside_chats()});
  }
  return shapes;
}

// The text is the join of all but the last required field, and any second text is optional.
std::vector<Shape> labelled_shapes(const v1::JobSpec& spec) {
  Names named;
  for (const std::string& column : spec.text_column_names()) named.push_back(plain_name(column));
  if (spec.has_dataset_text_field()) named = {plain_name(spec.dataset_text_field())};
  std::vector<Shape> shapes;
  for (const std::string& label : spec.has_label_column_name()
                                      ? Names{plain_name(spec.label_column_name())}
                                      : Names{"label", "labels"}) {
    if (!named.empty()) {
      shapes.push_back({Kind::kLabelled, "text and label", joined(named, {label}), {"text_pair"}});
      continue;
    }
    shapes.push_back(
        {Kind::kLabelled, "token ids", {"input_ids", label}, {"attention_mask", "token_type_ids"}});
    for (const auto& [text, second] : {std::pair("text", "text_pair"),
                                       {"sentence", "text_pair"},
                                       {"sentence1", "sentence2"},
                                       {"premise", "hypothesis"}})
      shapes.push_back({Kind::kLabelled, "text and label", {text, label}, {second}});
  }
  return shapes;
}

}  // namespace

std::vector<Shape> shapes_for(const v1::JobSpec& spec, Reading reading) {
  if (reading == Reading::kToScore) {
    std::vector<Shape> shapes = labelled_shapes(spec);
    std::ranges::copy(verdict_shapes(), std::back_inserter(shapes));
    return shapes;
  }
  switch (spec::method_of(spec)) {
    case spec::Method::kDpo:
      return preference_shapes({});
    case spec::Method::kReward:
      return preference_shapes({"margin"});
    case spec::Method::kKto:
      return verdict_shapes();
    case spec::Method::kClassify:
      return labelled_shapes(spec);
    case spec::Method::kSft:
    case spec::Method::kGrpo:
    case spec::Method::kDistill:
      break;
  }
  std::vector<Shape> shapes =
      sft_shapes(plain_name(spec.dataset_text_field()), spec.has_dataset_text_field());
  add_pairs(spec, shapes);
  return shapes;
}

Names names_of_language(const std::string& language) {
  const std::string name = plain_name(language);
  return {name, name.substr(0, name.find('_'))};
}

}  // namespace hone::data
