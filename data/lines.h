#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace hone::data {

// The whole of a text file, in UTF-8.
std::string read_text(const std::filesystem::path& file);

// Calls `visit` with the number and the UTF-8 text of each line that is not blank, until it
// returns false.
void for_each_line(const std::filesystem::path& file,
                   const std::function<bool(std::int64_t, std::string_view)>& visit);

}  // namespace hone::data
