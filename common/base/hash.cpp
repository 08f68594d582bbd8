#include "common/base/hash.h"

#include <openssl/evp.h>
#include <openssl/rand.h>

#include <array>
#include <memory>

#include "common/base/error.h"
#include "common/base/files.h"
#include "common/base/progress.h"
#include "common/base/stop.h"

namespace hone {
namespace {

void check(int result) {
  if (result != 1) fail(Code::kInternal, "OpenSSL could not compute a SHA-256");
}

}  // namespace

Digest::Digest(const char* algorithm) : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  check(EVP_DigestInit_ex(context_.get(), EVP_get_digestbyname(algorithm), nullptr));
}

void Digest::add(std::string_view bytes) {
  check(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()));
}

std::string Digest::finish() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  check(EVP_DigestFinal_ex(context_.get(), digest.data(), &size));
  return fmt::format("{:02x}", fmt::join(digest.begin(), digest.begin() + size, ""));
}

std::string sha256(std::string_view bytes) {
  Sha256 hash;
  hash.add(bytes);
  return hash.finish();
}

std::string sha1(std::string_view bytes) {
  Digest hash("SHA1");
  hash.add(bytes);
  return hash.finish();
}

std::string sha256_of_file(const fs::path& path, const std::stop_token& stop) {
  constexpr std::int64_t kChunk = 1 << 20;
  const File file = File::for_reading(path);
  Sha256 hash;
  for (std::int64_t offset = 0, size = file.size(); offset < size; offset += kChunk) {
    throw_if_stopped(stop);
    hash.add(file.read(offset, kChunk));
    note_progress();
  }
  return hash.finish();
}

bool is_hex(std::string_view text, std::size_t digits) {
  return text.size() == digits &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

std::string random_id() {
  std::array<unsigned char, 16> bytes{};
  if (RAND_bytes(bytes.data(), bytes.size()) != 1) fail(Code::kInternal, "no random numbers");
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

}  // namespace hone
