// What keeps the other sites in a user's browser away from the server.
#pragma once

#include "server/http/route.h"

namespace hone::server::http {

// Refuses a request that another site has caused. A link to the page itself passes.
void require_own_site(const Head& head, bool is_the_page);

// A server without tokens trusts where a request comes from. Another site could give its own name
// this machine's address, so names that it could have are refused.
void require_local_name(const Head& head);

// For every response.
const Strings& guarding_headers();

}  // namespace hone::server::http
