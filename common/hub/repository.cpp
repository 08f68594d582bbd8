#include "common/hub/repository.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <spdlog/spdlog.h>

#include <regex>

#include "common/base/hash.h"
#include "common/base/hash_cache.h"
#include "common/base/json.h"
#include "common/base/progress.h"
#include "common/base/stop.h"
#include "common/base/text.h"
#include "common/formats/model_folder.h"

namespace hone::hub {
namespace {

using namespace std::chrono_literals;

constexpr const char* kWaysToAToken =
    "set hub_token; `true` takes your HF_TOKEN or your login. A server's worker lends its own only "
    "under --share_hub_login";
constexpr std::size_t kCommitDigits = 40;

std::optional<std::string> first_set(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (auto value = environment(name)) return value;
  }
  return std::nullopt;
}

bool is_on(const std::optional<std::string>& value) {
  const std::string text = absl::AsciiStrToLower(value.value_or(""));
  return text == "1" || text == "on" || text == "yes" || text == "true";
}

std::string plural(Kind kind) { return kind == Kind::kModel ? "models" : "datasets"; }

// The path of a repository's page.
std::string page_of(Kind kind, const std::string& id) {
  return kind == Kind::kModel ? id : "datasets/" + id;
}

std::string read_trimmed(const fs::path& file) {
  return std::string(absl::StripAsciiWhitespace(read_file(file)));
}

// By `RateLimit: "api";r=0;t=55`, or else by `Retry-After`.
std::optional<int> seconds_to_wait(const net::Response& response) {
  int seconds = 0;
  const std::string limit = response.header("ratelimit");
  for (const auto part : absl::StrSplit(limit, absl::ByAnyChar(";, "))) {
    if (absl::StartsWith(part, "t=") && absl::SimpleAtoi(part.substr(2), &seconds)) return seconds;
  }
  return absl::SimpleAtoi(response.header("retry-after"), &seconds) ? std::optional(seconds)
                                                                    : std::nullopt;
}

// The query of the page that the `Link` header calls the next. A mirror may name the Hub's host
// there.
std::optional<std::string> next_query(const net::Response& response) {
  const std::string links = response.header("link");
  const std::size_t end = links.rfind('>', links.find(R"(rel="next")"));
  if (links.find(R"(rel="next")") == std::string::npos || end == std::string::npos)
    return std::nullopt;
  const std::size_t start = links.find('?', links.rfind('<', end));
  return start < end ? std::optional(links.substr(start, end - start)) : std::nullopt;
}

}  // namespace

Settings Settings::from_environment() {
  const fs::path home = expand_home(environment("HF_HOME").value_or(
      environment("XDG_CACHE_HOME").value_or("~/.cache") + "/huggingface"));
  Settings settings;
  settings.endpoint = environment("HF_ENDPOINT").value_or("https://huggingface.co");
  if (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  settings.login = net::take_login(settings.endpoint);
  settings.cache =
      expand_home(first_set({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}).value_or(home / "hub"));
  settings.offline = is_on(first_set({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}));
  if (is_on(environment("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return settings;

  const fs::path token_file = expand_home(environment("HF_TOKEN_PATH").value_or(home / "token"));
  if (const auto token = first_set({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"})) {
    settings.token = std::string(absl::StripAsciiWhitespace(*token));
  } else if (fs::exists(token_file)) {
    settings.token = read_trimmed(token_file);
  }
  return settings;
}

net::Response Settings::send(net::Request request, const std::stop_token& stop) const {
  request.token = token;
  request.login = login;
  // The Hub counts requests in windows of five minutes.
  constexpr int kWindow = 300;
  for (int waited = 0;;) {
    net::Response response = net::send(request, stop);
    if (response.status != 429 || waited >= 12 * kWindow) return response;
    const int seconds =
        std::clamp(seconds_to_wait(response).value_or(std::min(waited, 60)), 0, kWindow) + 1;
    warn(fmt::format("{} limits the rate of requests; waiting {} s", endpoint, seconds));
    waited += seconds;
    for (int left = seconds; left > 0 && sleep_for(1s, stop); --left) note_progress();
    throw_if_stopped(stop);
  }
}

fs::path Repository::root_in(const fs::path& cache, Kind kind, const std::string& id) {
  if (!is_repository_id(id)) refuse("'{}' is neither a folder nor a Hub id", id);
  return cache / (plural(kind) + "--" + absl::StrReplaceAll(id, {{"/", "--"}}));
}

Repository::Repository(Settings settings, Kind kind, std::string id, const std::string& revision,
                       std::stop_token stop)
    : settings_(std::move(settings)),
      kind_(kind),
      id_(std::move(id)),
      stop_(std::move(stop)),
      root_(root_in(settings_.cache, kind_, id_)) {
  checked_relative(revision);
  if (settings_.offline) {
    if (pin_from_cache(revision)) return;
    fail(Code::kNotFound, "{} at {} is not in the cache {}, and HF_HUB_OFFLINE is set", id_,
         revision, settings_.cache.string());
  }
  // What a commit holds never changes.
  commit_ = revision;
  online_ = is_hex(commit_, kCommitDigits) && read_listing(/*only_whole=*/true);
  if (online_) return;
  try {
    net::with_retries(stop_, [&] { pin_online(revision); });
  } catch (const Error& error) {
    if (error.code() != Code::kUnavailable || !pin_from_cache(revision)) throw;
    outage_ = error.what();
    spdlog::warn("using the cached {}: {}", id_, error.what());
  }
}

void Repository::pin_online(const std::string& revision) {
  const std::string listings =
      fmt::format("{}/api/{}/{}/revision/", settings_.endpoint, plural(kind_), id_);
  const auto missing = [&] { fail(Code::kNotFound, "{} has no revision '{}'", id_, revision); };
  const bool is_commit = is_hex(revision, kCommitDigits);
  std::string url = listings + net::url_escape(revision);
  net::Response response = send({.url = url});
  // Some mirrors list `main` alone, which does for a commit while it stands there.
  if (is_commit && response.status == 404) {
    url = listings + "main";
    response = send({.url = url});
  }
  if (response.header("x-error-code") == "RevisionNotFound") missing();
  check(response);

  Fields info(parse_object(response.body, url), url);
  commit_ = info.require<std::string>("sha");
  if (!is_hex(commit_, kCommitDigits)) refuse("{}: '{}' is not a commit", url, commit_);
  if (is_commit && commit_ != revision) missing();
  if (!read_listing(/*only_whole=*/true)) {
    // The Hub may cut this list in a large repository, but some mirrors have no other.
    const bool is_whole = list_tree();
    for (const Json& file :
         is_whole ? std::vector<Json>() : info.require<std::vector<Json>>("siblings"))
      files_[Fields(file, url).require<std::string>("rfilename")] = 0;
    // Without it, the shards that happen to be cached would pass for a whole split.
    nlohmann::json names;
    for (const auto& [name, size] : files_) names.push_back(name);
    write_file(listing(), nlohmann::json{{is_whole ? "tree" : "files",
                                          is_whole ? nlohmann::json(files_) : names}}
                              .dump());
  }
  online_ = true;
  const fs::path reference = root_ / "refs" / revision;
  const bool known = fs::exists(reference) && read_trimmed(reference) == commit_;
  if (revision != commit_ && !known) write_file(reference, commit_);
}

bool Repository::pin_from_cache(const std::string& revision) {
  const fs::path reference = root_ / "refs" / revision;
  commit_ = fs::exists(reference) ? read_trimmed(reference) : revision;
  if (!is_hex(commit_, kCommitDigits) || !fs::exists(folder())) return false;
  return read_listing(/*only_whole=*/false) || kind_ == Kind::kModel;
}

bool Repository::list_tree() {
  const std::string url =
      fmt::format("{}/api/{}/{}/tree/{}", settings_.endpoint, plural(kind_), id_, commit_);
  files_.clear();
  for (std::optional<std::string> query = "?recursive=true&expand=false"; query;) {
    const net::Response page = send({.url = url + *query});
    if (files_.empty() && page.status / 100 == 4 && page.status != 429) return false;
    check(page);
    for (const Json& item : parse_json(page.body, url)) {
      Fields entry(item, url);
      if (entry.require<std::string>("type") == "file")
        files_[entry.require<std::string>("path")] = entry.get<std::int64_t>("size", 0);
    }
    if (std::exchange(query, next_query(page)) == query) refuse("{}: its pages do not end", url);
  }
  return true;
}

bool Repository::read_listing(bool only_whole) try {
  files_.clear();
  const auto stored = parse_object<nlohmann::json>(read_file(listing()), "");
  if (stored.contains("tree")) {
    stored["tree"].get_to(files_);
  } else if (!only_whole) {
    for (const std::string name : stored.at("files")) files_[name] = 0;
  }
  return !files_.empty();
} catch (const std::exception&) {
  return false;
}

// The cache names a large file by its SHA-256, and a small one by a SHA-1: Git's, or some mirrors'
// own.
bool Repository::is_damaged(const fs::path& link) const {
  const std::string tag = fs::canonical(link).filename();
  if (is_sha256(tag)) return HashCache(settings_.hash_cache).sha256_of(link, stop_) != tag;
  if (!is_hex(tag, kCommitDigits)) return false;
  const std::string content = read_file(link);
  return sha1(fmt::format("blob {}{}{}", content.size(), '\0', content)) != tag &&
         sha1(content) != tag;
}

void Repository::fetch(const std::vector<std::string>& names) const {
  for (const std::string& name : names) {
    const fs::path link = folder() / checked_relative(name);
    if (fs::exists(link)) {
      if (!is_damaged(link)) continue;
      if (!online_)
        fail(outage_.empty() ? Code::kFailedPrecondition : Code::kUnavailable,
             "the cached {} of {} is damaged, and the Hub is out of reach: {}", name, id_,
             link.string());
      settings_.warn(
          fmt::format("the cached {} of {} is damaged, so it is fetched again", name, id_));
      fs::remove(fs::canonical(link));
    }
    if (!files_.contains(name)) continue;
    require_if_unreachable({name});
    if (!online_)
      fail(Code::kNotFound, "{} of {} is not in the cache, and HF_HUB_OFFLINE is set", name, id_);
    fetch_file(name);
  }
}

void Repository::require_if_unreachable(const std::vector<std::string>& names) const {
  for (const std::string& name : names) {
    if (!outage_.empty() && !fs::exists(folder() / name)) fail(Code::kUnavailable, "{}", outage_);
  }
}

void Repository::fetch_file(const std::string& name) const {
  const std::string url =
      fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, page_of(kind_, id_), commit_,
                  absl::StrReplaceAll(net::url_escape(name), {{"%2F", "/"}}));
  // The Hub describes a large file in its redirect; the store behind that may refuse a HEAD.
  net::Response head;
  bool linked = false;
  net::with_retries(stop_, [&] {
    head = send({.url = url, .headers_only = true});
    linked = !head.header("x-linked-size").empty();
    if (!linked) check(head);
  });
  const std::string tag = absl::StrReplaceAll(
      head.header(head.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag"),
      {{"W/", ""}, {"\"", ""}});
  std::int64_t size = 0;
  if (tag.empty() ||
      !absl::SimpleAtoi(head.header(linked ? "x-linked-size" : "content-length"), &size)) {
    refuse("{} gave no ETag or no length", url);
  }

  const File lock = File::for_writing(settings_.cache / ".locks" / root_.filename() /
                                      (checked_relative(tag) + ".lock"));
  lock.lock(stop_);
  const fs::path blob = root_ / "blobs" / tag;
  // Another commit may have brought it.
  if (fs::exists(blob) && is_damaged(blob)) fs::remove(blob);
  if (!fs::exists(blob)) {
    if (size > 1 << 20)
      settings_.inform(fmt::format("downloading {} ({})", name, format_bytes(size)));
    download(url, tag, size);
  }
  const fs::path link = folder() / name;
  if (fs::exists(link)) return;
  fs::remove(link);
  fs::create_symlink(blob.lexically_relative(make_folder(link.parent_path())), link);
}

void Repository::download(const std::string& url, const std::string& tag, std::int64_t size) const {
  const File partial = File::for_writing(root_ / "blobs" / (tag + ".incomplete"));
  require_room_on_disk(root_, size - partial.size());
  const auto fetch_rest = [&] {
    std::int64_t offset = partial.size();
    if (offset >= size) return;
    bool first = true;
    const auto sink = [&](long status, std::string_view bytes) {
      // A server that ignores the range starts again.
      if (std::exchange(first, false) && status != 206) offset = 0;
      partial.write(offset, bytes);
      offset += std::ssize(bytes);
    };
    check(send({.url = url, .offset = offset, .sink = sink}));
  };
  net::with_retries(stop_, fetch_rest, [&] { return partial.size(); });

  if (partial.size() != size || (is_sha256(tag) && sha256_of_file(partial.path(), stop_) != tag)) {
    fs::remove(partial.path());
    fail(Code::kDataLoss, "{} arrived damaged; it has been discarded", url);
  }
  rename_durably(partial.path(), root_ / "blobs" / tag);
}

void Repository::check(const net::Response& response) const {
  const long status = response.status;
  if (status / 100 == 2) return;
  if (response.header("x-error-code") == "GatedRepo") {
    fail(Code::kPermissionDenied, "{0} is gated: ask for access at {1}/{2}, and {3}", id_,
         settings_.endpoint, page_of(kind_, id_), kWaysToAToken);
  }
  if (status == 401 || status == 403 || status == 404) {
    fail(Code::kNotFound,
         "'{}' is not a folder, and {} does not offer it (HTTP {}); if it is private or gated, {}",
         id_, settings_.endpoint, status, kWaysToAToken);
  }
  fail(Code::kUnavailable, "{} answered HTTP {} for {}", settings_.endpoint, status, id_);
}

}  // namespace hone::hub
