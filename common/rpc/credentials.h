#pragma once

#include <string>

#include "common/base/files.h"

namespace hone::rpc {

// What one program shows of itself and trusts, as a `--credentials` folder holds it. Each part may
// be empty. The files have the names that Kubernetes gives the parts of a TLS secret.
struct Credentials {
  // ca.crt: who must have signed the other end's certificate.
  std::string authority;
  // tls.crt and tls.key
  std::string certificate;
  std::string key;
  // token
  std::string token;

  // An empty name gives none. HONE_TOKEN takes the place of the folder's token.
  static Credentials read(const std::string& folder);
  // Into a new folder that only this user can enter.
  void write(const fs::path& folder) const;
};

// Whether traffic to the address stays on this machine.
bool is_local(const std::string& address);

}  // namespace hone::rpc
