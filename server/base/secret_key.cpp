#include "server/base/secret_key.h"

#include <absl/strings/escaping.h>
#include <openssl/evp.h>

#include <memory>

#include "common/base/error.h"
#include "common/base/hash.h"
#include "common/base/text.h"

namespace hone::server {
namespace {

// Encrypted text is the nonce, the tag and then the rest.
constexpr int kNonceBytes = 12;
constexpr int kTagBytes = 16;

unsigned char* raw(std::string& bytes) { return reinterpret_cast<unsigned char*>(bytes.data()); }

// Changes `text` in place. Writes the tag when it encrypts, and checks it when it decrypts.
bool run_cipher(bool encrypts, std::string key, std::string nonce, std::string& tag,
                std::string& text) {
  const std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> owner(EVP_CIPHER_CTX_new(),
                                                                         EVP_CIPHER_CTX_free);
  EVP_CIPHER_CTX* cipher = owner.get();
  int size = 0;
  return EVP_CipherInit_ex(cipher, EVP_aes_256_gcm(), nullptr, raw(key), raw(nonce), encrypts) ==
             1 &&
         EVP_CipherUpdate(cipher, raw(text), &size, raw(text), static_cast<int>(text.size())) ==
             1 &&
         (encrypts ||
          EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_SET_TAG, kTagBytes, raw(tag)) == 1) &&
         EVP_CipherFinal_ex(cipher, raw(text), &size) == 1 &&
         (!encrypts ||
          EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_AEAD_GET_TAG, kTagBytes, raw(tag)) == 1);
}

}  // namespace

SecretKey::SecretKey(const fs::path& file) {
  if (!fs::exists(file)) write_file(file, random_id() + random_id() + "\n");
  const std::string text(stripped(read_file(file)));
  if (text.size() < 32)
    refuse("{} is too short for a secret key, which has 32 bytes or more", file.string());
  key_ = absl::HexStringToBytes(sha256(text));
}

std::string SecretKey::mark() const { return sha256("the mark of " + key_); }

std::string SecretKey::encrypt(const std::string& text) const {
  if (text.empty()) return "";
  const std::string nonce = absl::HexStringToBytes(random_id()).substr(0, kNonceBytes);
  std::string tag(kTagBytes, '\0');
  std::string hidden = text;
  if (!run_cipher(true, key_, nonce, tag, hidden))
    fail(Code::kInternal, "OpenSSL could not encrypt");
  return nonce + tag + hidden;
}

std::optional<std::string> SecretKey::decrypt(const std::string& bytes) const {
  if (bytes.empty()) return "";
  if (bytes.size() < kNonceBytes + kTagBytes) return std::nullopt;
  std::string tag = bytes.substr(kNonceBytes, kTagBytes);
  std::string text = bytes.substr(kNonceBytes + kTagBytes);
  if (!run_cipher(false, key_, bytes.substr(0, kNonceBytes), tag, text)) return std::nullopt;
  return text;
}

}  // namespace hone::server
