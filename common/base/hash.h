#pragma once

#include <filesystem>
#include <memory>
#include <stop_token>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace hone {

// Gives lower-case hexadecimal.
class Digest {
 public:
  // By OpenSSL's name.
  explicit Digest(const char* algorithm);
  void add(std::string_view bytes);
  std::string finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

// Hone's own hashes are all of this kind.
struct Sha256 : Digest {
  Sha256() : Digest("SHA256") {}
};

std::string sha256(std::string_view bytes);
// Only to check a file against the name that Git gives it.
std::string sha1(std::string_view bytes);
std::string sha256_of_file(const std::filesystem::path& path, const std::stop_token& stop = {});
bool is_hex(std::string_view text, std::size_t digits);
inline bool is_sha256(std::string_view text) { return is_hex(text, 64); }

// 128 random bits in hexadecimal.
std::string random_id();

// The secret of a new token. The prefix lets one in the wrong place be told.
inline constexpr const char* kSecretPrefix = "hone_";
inline std::string make_secret() { return kSecretPrefix + random_id() + random_id(); }

}  // namespace hone
