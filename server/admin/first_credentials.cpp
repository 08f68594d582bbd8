#include "common/base/hash.h"
#include "common/base/json.h"
#include "server/admin/admin.h"
#include "server/admin/certificate.h"

namespace hone::server {
namespace {

constexpr const char* kFirstTokensFile = "tokens.json";

}  // namespace

void make_first_credentials(const fs::path& folder, const std::vector<std::string>& hosts,
                            int days) {
  require_new_or_empty(folder);
  std::vector<std::string> names = {"localhost", "127.0.0.1", "::1"};
  names.insert(names.end(), hosts.begin(), hosts.end());
  const KeyPair authority = make_authority(days);
  const KeyPair server = make_certificate(authority, "Hone server", names, days);

  make_private_folder(folder);
  rpc::Credentials{.certificate = authority.certificate, .key = authority.key}.write(folder /
                                                                                     "authority");
  rpc::Credentials{authority.certificate, server.certificate, server.key}.write(folder / "server");
  Json tokens = Json::array();
  for (const auto& [user, role] :
       {std::pair("admin", v1::Token::ADMIN), std::pair("worker", v1::Token::WORKER)}) {
    const KeyPair client = make_certificate(authority, user, {}, days);
    const std::string secret = make_secret();
    rpc::Credentials{authority.certificate, client.certificate, client.key, secret + "\n"}.write(
        folder / user);
    tokens.push_back(
        {{"user", user}, {"role", v1::Token::Role_Name(role)}, {"secret_sha256", sha256(secret)}});
  }
  write_json(folder / "server" / kFirstTokensFile, {{"tokens", tokens}});
}

std::vector<v1::CreateTokenRequest> read_first_tokens(const std::string& credentials) {
  if (credentials.empty()) return {};
  const fs::path file = expand_home(credentials) / kFirstTokensFile;
  std::vector<v1::CreateTokenRequest> requests;
  for (const Json& entry :
       Fields(read_optional_json(file), file).get<std::vector<Json>>("tokens", {})) {
    Fields fields(entry, file);
    v1::Token::Role role{};
    if (const auto name = fields.require<std::string>("role");
        !v1::Token::Role_Parse(name, &role)) {
      refuse("{}: the role '{}' is not ADMIN, USER, VIEWER or WORKER", file.string(), name);
    }
    v1::CreateTokenRequest& request = requests.emplace_back();
    request.mutable_token()->set_role(role);
    request.mutable_token()->set_user(fields.require<std::string>("user"));
    request.set_secret_sha256(fields.require<std::string>("secret_sha256"));
  }
  return requests;
}

}  // namespace hone::server
