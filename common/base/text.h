#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hone {

// "; did you mean 'x'?" for the one of `known` that was mistyped, or nothing.
std::string suggestion(std::string_view typed, const std::vector<std::string>& known);

// In lower case, without the spaces at its ends, and with `_` for those within.
std::string plain_name(std::string_view typed);

// Without the spaces of any script at its ends, as Jinja's `trim` leaves it.
std::string_view stripped(std::string_view text);

// With U+FFFD in place of the bytes that are not UTF-8.
std::string as_valid_utf8(std::string_view text);

// On one line, with escapes for the characters that could steer a terminal, `but` for those. JSON
// stays valid.
std::string without_controls(std::string_view text, std::string_view but = "");
// The same with its line feeds, and each later line indented so that it cannot pass for an entry.
std::string as_log_entry(std::string_view text);

// "1 row", "2 rows"
std::string counted(std::int64_t count, std::string_view noun);

// "1.5 GiB"
std::string format_bytes(std::int64_t bytes);

// Whether the text holds only visible ASCII, as a token in a header must.
bool is_one_word(std::string_view text);

// An environment variable, unless it is unset or empty.
std::optional<std::string> environment(const char* name);

}  // namespace hone
