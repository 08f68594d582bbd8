#pragma once

#include <string>
#include <vector>

namespace hone::server {

// In PEM.
struct KeyPair {
  std::string certificate;
  std::string key;
};

KeyPair make_authority(int days);
// For a server at `hosts`, which are names or IP addresses; without any, for a client.
KeyPair make_certificate(const KeyPair& authority, const std::string& name,
                         const std::vector<std::string>& hosts, int days);

}  // namespace hone::server
