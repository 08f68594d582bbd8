#include "common/base/text.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <numeric>
#include <utility>

#include "common/base/json.h"

namespace hone {
namespace {

// Two neighbours that have changed places count as one edit.
std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector cost(from.size() + 1, std::vector<std::size_t>(to.size() + 1));
  std::iota(cost[0].begin(), cost[0].end(), 0);
  for (std::size_t i = 1; i <= from.size(); ++i) {
    cost[i][0] = i;
    for (std::size_t j = 1; j <= to.size(); ++j) {
      cost[i][j] = std::min({cost[i - 1][j - 1] + (from[i - 1] == to[j - 1] ? 0 : 1),
                             cost[i - 1][j] + 1, cost[i][j - 1] + 1});
      if (i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1])
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
    }
  }
  return cost.back().back();
}

// The code point at the start of valid UTF-8, and its bytes.
std::pair<char32_t, std::size_t> first_letter(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  const std::size_t size = std::max(std::countl_one(lead), 1);
  char32_t letter = size == 1 ? lead : lead & (0x7f >> size);
  for (const char next : text.substr(1, size - 1)) letter = letter << 6 | (next & 0x3f);
  return {letter, size};
}

// Those of C0 and C1, the separators of lines, and what reverses the order of a line.
bool is_control(char32_t letter) {
  return letter < 0x20 || (letter >= 0x7f && letter <= 0x9f) ||
         (letter >= 0x2028 && letter <= 0x202e) || (letter >= 0x2066 && letter <= 0x2069);
}

}  // namespace

std::string suggestion(std::string_view typed, const std::vector<std::string>& known) {
  // Only a slip of the hand: a name that merely looks alike means something else.
  std::size_t least = std::min<std::size_t>((typed.size() + 1) / 4, 2) + 1;
  std::string advice;
  for (const std::string& name : known) {
    if (std::max(name.size(), typed.size()) - std::min(name.size(), typed.size()) >= least)
      continue;
    const std::size_t edits =
        edit_distance(absl::AsciiStrToLower(std::string(typed)), absl::AsciiStrToLower(name));
    if (edits >= least) continue;
    least = edits;
    advice = fmt::format("; did you mean '{}'?", name);
  }
  return advice;
}

std::string plain_name(std::string_view typed) {
  std::string name(stripped(typed));
  absl::AsciiStrToLower(&name);
  std::ranges::replace(name, ' ', '_');
  return name;
}

std::string_view stripped(std::string_view text) {
  static constexpr auto kSpaces = std::to_array<std::string_view>(
      {" ",      "\t",     "\n",     "\v",     "\f",     "\r",     "\u0085", "\u00a0", "\u1680",
       "\u2000", "\u2001", "\u2002", "\u2003", "\u2004", "\u2005", "\u2006", "\u2007", "\u2008",
       "\u2009", "\u200a", "\u2028", "\u2029", "\u202f", "\u205f", "\u3000"});
  for (std::size_t before = std::string::npos; std::exchange(before, text.size()) != text.size();) {
    if (text.empty() || (absl::ascii_isgraph(text.front()) && absl::ascii_isgraph(text.back())))
      break;
    for (const std::string_view space : kSpaces) {
      if (text.ends_with(space)) text.remove_suffix(space.size());
      if (text.starts_with(space)) text.remove_prefix(space.size());
    }
  }
  return text;
}

std::string as_valid_utf8(std::string_view text) {
  return Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace));
}

std::string without_controls(std::string_view text, std::string_view but) {
  const std::string valid = as_valid_utf8(text);
  std::string shown;
  for (std::string_view rest = valid; !rest.empty();) {
    const auto [letter, size] = first_letter(rest);
    if (!is_control(letter) || but.find(rest.front()) != std::string_view::npos) {
      shown += rest.substr(0, size);
    } else {
      shown +=
          letter < 0x20 ? fmt::format("\\x{:02x}", +letter) : fmt::format("\\u{:04x}", +letter);
    }
    rest.remove_prefix(size);
  }
  return shown;
}

std::string as_log_entry(std::string_view text) {
  return absl::StrReplaceAll(without_controls(text, "\n"), {{"\n  ", "\n  "}, {"\n", "\n  "}});
}

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string format_bytes(std::int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  auto amount = static_cast<double>(bytes) / 1024;
  std::string_view prefixes = "KMGT";
  for (; amount >= 1024 && prefixes.size() > 1; prefixes.remove_prefix(1)) amount /= 1024;
  return fmt::format("{:.1f} {}iB", amount, prefixes.front());
}

bool is_one_word(std::string_view text) {
  return std::ranges::all_of(text, [](char letter) { return letter > ' ' && letter <= '~'; });
}

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (!value || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace hone
