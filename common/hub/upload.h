// Puts a model on the Hub, by the calls that huggingface_hub makes without Xet.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "common/base/json.h"
#include "common/hub/repository.h"

namespace hone::hub {

// A branch of a model's repository, that its user may write to.
class Destination {
 public:
  // Makes the repository and the branch if they are missing. Refuses a public one for what is to be
  // private. An id without an owner is the token's user's.
  Destination(Settings settings, const std::string& id, std::string branch, bool is_private,
              std::stop_token stop);

  const std::string& id() const { return id_; }

  // Makes one commit with the files, by their paths in the repository, and without any other that
  // `is_outdated`. What an earlier call has sent is not sent again. Returns the branch's URL.
  std::string commit(const std::map<std::string, fs::path>& files, const std::string& summary,
                     const std::function<bool(const std::string&)>& is_outdated) const;

 private:
  // Throws for any status but a success, or one of `tolerated`, which gives null.
  Json call(const net::Request& request, std::initializer_list<long> tolerated = {}) const;
  Json post(const std::string& url, const Json& body, std::initializer_list<long> tolerated = {},
            const std::vector<std::string>& headers = {"Content-Type: application/json"}) const;
  std::string url_of(const std::string& action) const;
  void create(bool is_private) const;
  // Its line of the commit; null if the branch has that very file.
  Json add(const std::string& path, const fs::path& file) const;
  void send_to_lfs(const std::string& path, const fs::path& file, const Json& object) const;

  Settings settings_;
  std::string id_;
  std::string branch_;
  std::stop_token stop_;
};

}  // namespace hone::hub
