// The commands that an operator runs beside the server, on its files.
#pragma once

#include <string>
#include <vector>

#include "common/rpc/credentials.h"
#include "hone/v1/access_service.pb.h"

namespace hone::server {

// Makes an authority of its own, and with it the credentials of a server at `hosts`, of an admin
// and of the workers: the folders `server`, `admin` and `worker` in `folder`, which must be new or
// empty.
void make_first_credentials(const fs::path& folder, const std::vector<std::string>& hosts,
                            int days);
// The tokens that a server's credentials bring, if any.
std::vector<v1::CreateTokenRequest> read_first_tokens(const std::string& credentials);
// Refuses a certificate that cannot be read, has expired or is not the key's.
void check_key_pair(const rpc::Credentials& credentials);

// These two are safe while a server uses the data folder.
//
// Makes `copy`, which must be new or empty, a data folder with the jobs as they were at one moment.
// It appears whole or not at all. Running jobs are queued in it.
void back_up(const fs::path& data_folder, const fs::path& copy);
// What is wrong with the folder, a line for each. It reads every blob.
std::vector<std::string> audit(const fs::path& data_folder);

// Refuses a folder that holds anything.
void require_new_or_empty(const fs::path& folder);
// Refuses a folder without a database, and otherwise returns its path.
fs::path find_database(const fs::path& data_folder);

}  // namespace hone::server
