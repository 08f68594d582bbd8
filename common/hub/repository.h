#pragma once

#include <functional>
#include <map>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "common/base/files.h"
#include "common/net/http.h"

namespace hone::hub {

struct Settings {
  // Without a name and password, so that messages may show it.
  std::string endpoint;
  // `NAME:PASSWORD`, if HF_ENDPOINT holds them.
  std::string login;
  std::string token;
  fs::path cache;
  bool offline = false;
  // As HashCache takes it.
  fs::path hash_cache;
  // Told of each large download, and of each wait or damaged file.
  std::function<void(const std::string&)> inform = [](const std::string&) {};
  std::function<void(const std::string&)> warn = [](const std::string&) {};

  // From the variables and the token file that huggingface_hub reads.
  static Settings from_environment();

  // With the token or the login. It waits out the Hub's rate limit.
  net::Response send(net::Request request, const std::stop_token& stop) const;
};

enum class Kind { kModel, kDataset };

// One commit of a model or a data set on the Hub, held in the cache that huggingface_hub uses.
// Other processes, Python's too, may use that cache at the same time.
class Repository {
 public:
  // Pins `revision` to a commit. Offline, or when the Hub cannot be reached, it takes the cache's.
  Repository(Settings settings, Kind kind, std::string id, const std::string& revision,
             std::stop_token stop);

  // The folder of the cache that holds all of a repository.
  static fs::path root_in(const fs::path& cache, Kind kind, const std::string& id);

  const std::string& commit() const { return commit_; }
  fs::path folder() const { return root_ / "snapshots" / commit_; }
  // All that the commit has, each with its size or 0. None are known of a model that only Python
  // has
  // cached, while the Hub is not used.
  const std::map<std::string, std::int64_t>& files() const { return files_; }

  // Puts in `folder()` those of the files that the commit has. A broken download goes on from where
  // it stopped, and a cached file that has lost its hash is fetched again.
  void fetch(const std::vector<std::string>& names) const;
  // Throws Code::kUnavailable if the Hub could not be reached, and the cache lacks one of the
  // files.
  void require_if_unreachable(const std::vector<std::string>& names) const;

 private:
  net::Response send(const net::Request& request) const { return settings_.send(request, stop_); }
  void pin_online(const std::string& revision);
  bool pin_from_cache(const std::string& revision);
  bool list_tree();
  bool read_listing(bool only_whole);
  bool is_damaged(const fs::path& link) const;
  void fetch_file(const std::string& name) const;
  void download(const std::string& url, const std::string& tag, std::int64_t size) const;
  void check(const net::Response& response) const;
  fs::path listing() const { return root_ / "listings" / commit_; }

  Settings settings_;
  Kind kind_;
  std::string id_;
  std::stop_token stop_;
  fs::path root_;
  std::string commit_;
  std::map<std::string, std::int64_t> files_;
  bool online_ = false;
  // Why the Hub could not be reached, if that is so.
  std::string outage_;
};

}  // namespace hone::hub
