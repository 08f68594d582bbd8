// What users have used of the fleet, and the caps on that.
#pragma once

#include "server/service/server_state.h"

namespace hone::server {

// By name: those that the caller may see, of all who may submit jobs or have done so.
std::vector<v1::User> list_users(ServerState& server, const Caller& caller,
                                 const v1::ListUsersRequest& period);

v1::User limit_user(ServerState& server, const v1::LimitUserRequest& request);

// Refuses a name that no token has which could submit a job. Whoever got it later would inherit.
void require_user(ServerState& server, const std::string& name);

}  // namespace hone::server
