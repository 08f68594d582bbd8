#include "server/service/api.h"
#include "server/service/page.h"

namespace hone::server {

v1::Token answer(const Call& call, const v1::CreateTokenRequest& request) {
  if (call.server.tokens.is_open())
    fail(Code::kFailedPrecondition,
         "this server is open; `hone-server init` makes its first tokens");
  return call.server.tokens.create(request);
}

v1::ListTokensResponse answer(const Call& call, const v1::ListTokensRequest& request) {
  const Page page(request);
  const auto id_of = [](const v1::Token& token) { return token_id(token.name()); };
  std::vector<v1::Token> tokens = call.server.tokens.list();
  std::erase_if(tokens,
                [&](const v1::Token& token) { return id_of(token) <= page.after_number(0); });
  v1::ListTokensResponse response;
  response.set_next_page_token(page.fill(*response.mutable_tokens(), tokens, id_of));
  return response;
}

v1::Token answer(const Call& call, const v1::RevokeTokenRequest& request) {
  return call.server.tokens.revoke(request.name());
}

v1::Token answer(const Call& call, const v1::GetCallerRequest& /*request*/) { return call.caller; }

}  // namespace hone::server
