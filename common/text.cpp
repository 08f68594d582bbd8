#include "common/text.h"

#include <absl/strings/ascii.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>
#include <utility>

namespace hone {
namespace {

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string suggestion(std::string_view typed, const std::vector<std::string>& known) {
  // A name is also near if it holds all that was typed, or is the start of it.
  const auto distance = [&](const std::string& name) {
    const std::size_t edits = edit_distance(typed, name);
    const bool holds = typed.size() > 3 && name.find(typed) != std::string::npos;
    const bool starts = name.size() > 5 && typed.starts_with(name);
    return std::pair(std::min<std::size_t>(edits, starts ? 1 : holds ? 2 : edits), edits);
  };
  const auto nearest = std::ranges::min_element(known, {}, distance);
  if (nearest == known.end() || distance(*nearest).first > (typed.size() + 1) / 2) return "";
  return fmt::format("; did you mean '{}'?", *nearest);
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

std::string without_controls(std::string_view text) {
  std::string shown;
  for (const char letter : text) {
    const bool is_control = absl::ascii_iscntrl(letter) && letter != '\n';
    shown +=
        is_control ? fmt::format("\\x{:02x}", static_cast<int>(letter)) : std::string(1, letter);
  }
  return shown;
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
