#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hone {

// "; did you mean 'x'?" for the nearest of `known`, or nothing if none is near.
std::string suggestion(std::string_view typed, const std::vector<std::string>& known);

// "1.5 GiB"
std::string format_bytes(std::int64_t bytes);

// Whether the text holds only visible ASCII, as a token in a header must.
bool is_one_word(std::string_view text);

// An environment variable, unless it is unset or empty.
std::optional<std::string> environment(const char* name);

}  // namespace hone
