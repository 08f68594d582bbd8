#pragma once

#include <optional>
#include <string>

#include "common/base/files.h"

namespace hone::server {

inline constexpr const char* kSecretKeyFile = "secret.key";

// Encrypts the secrets that the database holds, with AES-256-GCM. Safe to share between threads.
class SecretKey {
 public:
  // Makes the file if it is missing. Any text of 32 bytes or more serves.
  explicit SecretKey(const fs::path& file);

  // Empty text stays empty.
  std::string encrypt(const std::string& text) const;
  // Nothing if another key encrypted it.
  std::optional<std::string> decrypt(const std::string& bytes) const;

  // The same only for the same key, which it does not give away.
  std::string mark() const;

 private:
  std::string key_;
};

}  // namespace hone::server
