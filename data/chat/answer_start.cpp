#include "data/chat/answer_start.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>
#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "common/base/text.h"

namespace hone::data {
namespace {

constexpr std::size_t kLongestTag = 48;

bool is_in_a_word(char byte) {
  return absl::ascii_isalnum(byte) || byte == '_' || (byte & 0x80) != 0;
}

std::size_t end_in(std::string_view whole, std::string_view part) {
  return part.data() + part.size() - whole.data();
}

std::string_view without_leading_spaces(std::string_view text) {
  return text.substr(stripped(text).data() - text.data());
}

bool names_reasoning(std::string_view atom) {
  const std::string name = absl::AsciiStrToLower(std::string(atom));
  const auto has = [&](const char* word) { return absl::StrContains(name, word); };
  return (has("think") || has("reason") || has("thought")) && !has("/") && !has("end");
}

// The tag that closes the reasoning which this one opens; empty if it opens none.
std::string closing_tag(std::string_view tag) {
  if ((tag.front() != '<' && tag.front() != '[') || !names_reasoning(tag)) return "";
  if (absl::StrContains(absl::AsciiStrToLower(std::string(tag)), "start"))
    return absl::StrReplaceAll(std::string(tag), {{"START", "END"}, {"start", "end"}});
  return fmt::format("{}/{}", tag.front(), tag.substr(1));
}

// The same for a prompt that ends with a tag and a name, as `<|channel>thought` is closed by
// `<channel|>`.
std::string closing_of_channel(std::span<const std::string_view> prompt) {
  if (prompt.size() < 2 || !is_in_a_word(prompt.back().front()) || !names_reasoning(prompt.back()))
    return "";
  const std::string_view tag = prompt[prompt.size() - 2];
  if (!tag.starts_with("<|") || tag.ends_with("|>")) return "";
  return fmt::format("<{}|>", tag.substr(2, tag.size() - 3));
}

}  // namespace

Atoms::Atoms(const std::set<std::string>& added_tokens) {
  for (const std::string& token : added_tokens) {
    if (stripped(token).empty()) continue;
    added_.insert(token);
    lengths_.insert(token.size());
  }
}

std::string_view Atoms::added_token_at(std::string_view text) const {
  const auto next = added_.lower_bound(text.substr(0, 1));
  if (text.empty() || next == added_.end() || next->front() != text.front()) return {};
  for (const std::size_t length : lengths_) {
    if (length <= text.size() && added_.contains(text.substr(0, length)))
      return text.substr(0, length);
  }
  return {};
}

std::string_view Atoms::marker_at(std::string_view text) const {
  if (const std::string_view token = added_token_at(text); !token.empty()) return token;
  if (!text.starts_with('<') && !text.starts_with('[')) return {};
  const std::size_t end = text.substr(0, kLongestTag).find_first_of("<>[]\"{ \n", 1);
  const bool is_closed =
      end != std::string_view::npos && text[end] == (text.front() == '<' ? '>' : ']');
  return is_closed ? text.substr(0, end + 1) : std::string_view();
}

std::vector<std::string_view> Atoms::of(std::string_view text, std::size_t most) const {
  std::vector<std::string_view> atoms;
  while (!text.empty() && atoms.size() < most) {
    std::size_t size = marker_at(text).size();
    if (size == 0)
      size = std::max<std::size_t>(std::ranges::find_if_not(text, is_in_a_word) - text.begin(), 1);
    if (size > 1 || !absl::ascii_isspace(text.front())) atoms.push_back(text.substr(0, size));
    text.remove_prefix(size);
  }
  return atoms;
}

bool Atoms::is_cut_at(std::string_view text, std::size_t place) const {
  for (std::size_t back = 1; back <= std::min(place, kLongestTag); ++back) {
    if (marker_at(text.substr(place - back)).size() > back) return true;
  }
  return false;
}

std::string continuation(const Atoms& atoms, const Tails& tails, std::string_view answer,
                         std::string_view reasoning) {
  const std::vector<std::string_view> prompt = atoms.of(tails.prompt);
  const std::vector<std::string_view> lead = atoms.of(tails.lead);
  const std::vector<std::string_view> turn = atoms.of(tails.turn, prompt.size() + lead.size() + 1);

  // The header is what any answer opens with. The prompt has its atoms in order, and may have
  // others between them, such as a last instruction.
  const std::size_t header = std::ranges::mismatch(turn, lead).in1 - turn.begin();
  std::size_t taken = 0;
  auto unmatched = prompt.begin();
  for (std::size_t at = 0; at < header; ++at) {
    const auto found = std::find(unmatched, prompt.end(), turn[at]);
    if (found == prompt.end()) continue;
    unmatched = found + 1;
    taken = at + 1;
  }
  // The prompt may go on into what this answer opens with.
  for (; unmatched != prompt.end() && taken < turn.size() && *unmatched == turn[taken]; ++unmatched)
    ++taken;

  std::string_view rest = tails.turn.substr(taken > 0 ? end_in(tails.turn, turn[taken - 1]) : 0);
  const std::string_view served =
      tails.prompt.substr(unmatched != prompt.begin() ? end_in(tails.prompt, unmatched[-1]) : 0);
  const std::string_view spaces = served.substr(0, served.find_first_not_of(" \n\t"));
  rest.remove_prefix(std::ranges::mismatch(rest, spaces).in1 - rest.begin());
  if (unmatched == prompt.end()) return std::string(rest);

  const std::string_view before_answer =
      rest.substr(0, answer.empty() ? rest.size() : rest.rfind(answer));
  if (const std::string closing = closing_tag(prompt.back()); !closing.empty()) {
    if (before_answer.find(closing) != std::string_view::npos) return std::string(rest);
    return fmt::format("{}\n{}\n\n{}", reasoning, closing, without_leading_spaces(rest));
  }
  if (const std::string closing = closing_of_channel(prompt); !closing.empty()) {
    if (before_answer.find(closing) != std::string_view::npos) return std::string(rest);
    return fmt::format("{}{}{}{}", reasoning, reasoning.empty() ? "" : "\n", closing, rest);
  }
  const bool ends_in_a_tag = prompt.back().size() > 2 && !is_in_a_word(prompt.back().front());
  const std::size_t closed =
      ends_in_a_tag ? before_answer.find(prompt.back()) : std::string_view::npos;
  if (closed == std::string_view::npos) return std::string(rest);
  return std::string(without_leading_spaces(rest.substr(closed + prompt.back().size())));
}

}  // namespace hone::data
