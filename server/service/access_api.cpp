#include "server/service/api.h"
#include "server/service/page.h"
#include "server/service/users.h"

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
  call.server.tokens.reload();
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

v1::ListUsersResponse answer(const Call& call, const v1::ListUsersRequest& request) {
  const Page page(request);
  std::vector<v1::User> users = list_users(call.server, call.caller, request);
  std::erase_if(users, [&](const v1::User& user) { return user.name() <= page.after(); });
  v1::ListUsersResponse response;
  response.set_next_page_token(page.fill(*response.mutable_users(), users, &v1::User::name));
  return response;
}

v1::User answer(const Call& call, const v1::LimitUserRequest& request) {
  return limit_user(call.server, request);
}

v1::Token answer(const Call& call, const v1::GetCallerRequest& /*request*/) { return call.caller; }

}  // namespace hone::server
