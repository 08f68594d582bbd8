#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hone {

// "; did you mean 'x'?" for the nearest of `known`, or nothing if none is near.
std::string suggestion(std::string_view typed, const std::vector<std::string>& known);

// In lower case, without the spaces at its ends, and with `_` for those within.
std::string plain_name(std::string_view typed);

// Without the spaces of any script at its ends, as Jinja's `trim` leaves it.
std::string_view stripped(std::string_view text);

// With escapes for control characters other than the line feed, which could steer a terminal.
std::string without_controls(std::string_view text);

// "1 row", "2 rows"
std::string counted(std::int64_t count, std::string_view noun);

// "1.5 GiB"
std::string format_bytes(std::int64_t bytes);

// Whether the text holds only visible ASCII, as a token in a header must.
bool is_one_word(std::string_view text);

// An environment variable, unless it is unset or empty.
std::optional<std::string> environment(const char* name);

}  // namespace hone
