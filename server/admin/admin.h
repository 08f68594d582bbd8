// The commands that an operator runs beside the server, on its files.
#pragma once

#include <string>
#include <vector>

#include "common/rpc/credentials.h"
#include "hone/v1/access_service.pb.h"
#include "server/service/engines.h"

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

// These two are safe while servers run.
//
// Makes `copy` a data folder with the jobs as they were at one moment; running ones are queued in
// it. It must be new, empty, or an earlier backup of the same place, which then gets only the files
// that it lacks. A backup that is cut short leaves the earlier one whole.
struct BlobsCopied {
  std::int64_t files = 0;
  std::int64_t bytes = 0;
  // Those that are damaged or missing at the source.
  std::vector<std::string> lost;
};
BlobsCopied back_up(const Location& location, const fs::path& copy);
// What is wrong, a line for each. It reads every blob.
std::vector<std::string> audit(const Location& location);

// Copies a data folder that no server uses into a database and a bucket that none has used, and
// leaves it as it is. A second call goes on after a break. `key_file` is that of the servers to
// come.
BlobsCopied migrate(const Location& location, const std::optional<fs::path>& key_file);

// Lies in a backup until a server has used it.
inline constexpr const char* kBackupMark = "backup.json";

// Refuses a folder that holds anything.
void require_new_or_empty(const fs::path& folder);

}  // namespace hone::server
