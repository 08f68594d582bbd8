#pragma once

#include <filesystem>
#include <stop_token>
#include <string>
#include <string_view>

namespace hone {

// Hashes are SHA-256, in lower-case hexadecimal.
std::string sha256(std::string_view bytes);
std::string sha256_of_file(const std::filesystem::path& path, const std::stop_token& stop = {});
bool is_hex(std::string_view text, std::size_t digits);
inline bool is_sha256(std::string_view text) { return is_hex(text, 64); }

// 128 random bits in hexadecimal.
std::string random_id();

}  // namespace hone
