#include "common/rpc/credentials.h"

#include <absl/strings/ascii.h>

#include <array>
#include <regex>

#include "common/base/error.h"
#include "common/base/text.h"

namespace hone::rpc {
namespace {

using Part = std::pair<const char*, std::string Credentials::*>;
constexpr std::array kParts = {
    Part("ca.crt", &Credentials::authority), Part("tls.crt", &Credentials::certificate),
    Part("tls.key", &Credentials::key), Part("token", &Credentials::token)};

}  // namespace

Credentials Credentials::read(const std::string& folder) {
  Credentials credentials;
  if (!folder.empty()) {
    const fs::path root = expand_home(folder);
    if (!fs::is_directory(root)) refuse("--credentials: {} is not a folder", folder);
    for (const auto& [name, part] : kParts) {
      if (fs::exists(root / name)) credentials.*part = read_file(root / name);
    }
  }
  if (credentials.certificate.empty() != credentials.key.empty()) {
    refuse("--credentials: {} has only one of tls.crt and tls.key", folder);
  }
  credentials.token = environment("HONE_TOKEN").value_or(credentials.token);
  absl::StripAsciiWhitespace(&credentials.token);
  if (!is_one_word(credentials.token)) refuse("the token holds a space or an odd character");
  return credentials;
}

void Credentials::write(const fs::path& folder) const {
  make_private_folder(folder);
  for (const auto& [name, part] : kParts) {
    if ((this->*part).empty()) continue;
    write_file(folder / name, this->*part);
    fs::permissions(folder / name, fs::perms::owner_read | fs::perms::owner_write);
  }
}

bool is_local(const std::string& address) {
  static const std::regex kLocal(
      R"(unix:.*|(localhost|127(\.(25[0-5]|(2[0-4]|1\d|[1-9])?\d)){3}|\[::1\]):\d+)");
  return std::regex_match(address, kLocal);
}

}  // namespace hone::rpc
