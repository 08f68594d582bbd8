#include "hone/v1/access_service.grpc.pb.h"
#include "server/api/page.h"
#include "server/api/services.h"

namespace hone::server {
namespace {

using grpc::ServerContext;
using grpc::Status;

class AccessService final : public v1::AccessService::Service {
 public:
  AccessService(Authorizer& authorizer, Tokens& tokens)
      : authorizer_(authorizer), tokens_(tokens) {}

  Status CreateToken(ServerContext* context, const v1::CreateTokenRequest* request,
                     v1::Token* token) override {
    return authorizer_.serve(context, __func__, [&](const Caller&) {
      if (tokens_.is_open()) {
        fail(Code::kFailedPrecondition,
             "this server is open; `hone-server init` makes its first tokens");
      }
      *token = tokens_.create(*request);
    });
  }

  Status ListTokens(ServerContext* context, const v1::ListTokensRequest* request,
                    v1::ListTokensResponse* response) override {
    return authorizer_.serve(context, __func__, [&](const Caller&) {
      const Page page(*request);
      const auto id_of = [](const v1::Token& token) { return token_id(token.name()); };
      std::vector<v1::Token> tokens = tokens_.list();
      std::erase_if(tokens,
                    [&](const v1::Token& token) { return id_of(token) <= page.after_number(0); });
      response->set_next_page_token(page.fill(*response->mutable_tokens(), tokens, id_of));
    });
  }

  Status RevokeToken(ServerContext* context, const v1::RevokeTokenRequest* request,
                     v1::Token* token) override {
    return authorizer_.serve(context, __func__,
                             [&](const Caller&) { *token = tokens_.revoke(request->name()); });
  }

  Status GetCaller(ServerContext* context, const v1::GetCallerRequest*, v1::Token* token) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) { *token = caller; });
  }

 private:
  Authorizer& authorizer_;
  Tokens& tokens_;
};

}  // namespace

std::unique_ptr<grpc::Service> make_access_service(Authorizer& authorizer, Tokens& tokens) {
  return std::make_unique<AccessService>(authorizer, tokens);
}

}  // namespace hone::server
