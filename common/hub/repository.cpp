#include "common/hub/repository.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <spdlog/spdlog.h>

#include <regex>

#include "common/hash.h"
#include "common/json.h"
#include "common/model_folder.h"
#include "common/stop.h"
#include "common/text.h"

namespace hone::hub {
namespace {

using namespace std::chrono_literals;

constexpr int kTries = 4;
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

// Repeats `work` while the Hub is unavailable, until it has failed often with `progress` unchanged.
void with_retries(const std::stop_token& stop, const std::function<void()>& work,
                  const std::function<std::int64_t()>& progress) {
  for (int failures = 0;;) {
    const std::int64_t before = progress();
    try {
      work();
      return;
    } catch (const Error& error) {
      failures = progress() > before ? 0 : failures + 1;
      if (error.code() != Code::kUnavailable || failures == kTries) throw;
      spdlog::debug("trying again: {}", error.what());
    }
    sleep_for(failures * failures * 200ms, stop);
  }
}

void with_retries(const std::stop_token& stop, const std::function<void()>& work) {
  with_retries(stop, work, [] { return 0; });
}

}  // namespace

Settings Settings::from_environment() {
  const fs::path home = expand_home(environment("HF_HOME").value_or(
      environment("XDG_CACHE_HOME").value_or("~/.cache") + "/huggingface"));
  Settings settings;
  settings.endpoint = environment("HF_ENDPOINT").value_or("https://huggingface.co");
  if (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  static const std::regex kWithLogin("([^/]+://)([^/]*)@(.*)");
  if (std::smatch parts; std::regex_match(settings.endpoint, parts, kWithLogin)) {
    settings.login = parts[2];
    settings.endpoint = parts.format("$1$3");
  }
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
  try {
    with_retries(stop_, [&] { pin_online(revision); });
  } catch (const Error& error) {
    if (error.code() != Code::kUnavailable || !pin_from_cache(revision)) throw;
    outage_ = error.what();
    spdlog::warn("using the cached {}: {}", id_, error.what());
  }
}

Response Repository::send(Request request) const {
  request.token = settings_.token;
  request.login = settings_.login;
  return hub::send(request, stop_);
}

void Repository::pin_online(const std::string& revision) {
  const std::string listings =
      fmt::format("{}/api/{}/{}/revision/", settings_.endpoint, plural(kind_), id_);
  const auto missing = [&] { fail(Code::kNotFound, "{} has no revision '{}'", id_, revision); };
  const bool is_commit = is_hex(revision, kCommitDigits);
  std::string url = listings + url_escape(revision);
  Response response = send({.url = url});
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
  for (const Json& file : info.require<std::vector<Json>>("siblings")) {
    files_.insert(Fields(file, url).require<std::string>("rfilename"));
  }
  online_ = true;
  // Without it, the shards that happen to be cached would pass for a whole split.
  if (kind_ == Kind::kDataset && !fs::exists(listing())) write_json(listing(), {{"files", files_}});
  const fs::path reference = root_ / "refs" / revision;
  const bool known = fs::exists(reference) && read_trimmed(reference) == commit_;
  if (revision != commit_ && !known) write_file(reference, commit_);
}

bool Repository::pin_from_cache(const std::string& revision) {
  const fs::path reference = root_ / "refs" / revision;
  commit_ = fs::exists(reference) ? read_trimmed(reference) : revision;
  if (!is_hex(commit_, kCommitDigits) || !fs::exists(folder())) return false;
  if (kind_ == Kind::kModel) return true;
  files_ = Fields(read_optional_json(listing()), listing()).get<std::set<std::string>>("files", {});
  return !files_.empty();
}

void Repository::fetch(const std::vector<std::string>& names, const Announce& announce) {
  for (const std::string& name : names) {
    if (!files_.contains(name) || fs::exists(folder() / checked_relative(name))) continue;
    require_if_unreachable({name});
    if (!online_)
      fail(Code::kNotFound, "{} of {} is not in the cache, and HF_HUB_OFFLINE is set", name, id_);
    fetch_file(name, announce);
  }
}

void Repository::require_if_unreachable(const std::vector<std::string>& names) const {
  for (const std::string& name : names) {
    if (!outage_.empty() && !fs::exists(folder() / name)) fail(Code::kUnavailable, "{}", outage_);
  }
}

void Repository::fetch_file(const std::string& name, const Announce& announce) {
  const std::string url =
      fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, page_of(kind_, id_), commit_,
                  absl::StrReplaceAll(url_escape(name), {{"%2F", "/"}}));
  // The Hub describes a large file in its redirect; the store behind that may refuse a HEAD.
  Response head;
  bool linked = false;
  with_retries(stop_, [&] {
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
  if (!fs::exists(blob)) {
    announce(name, size);
    download(url, tag, size);
  }
  const fs::path link = folder() / name;
  if (fs::exists(link)) return;
  fs::remove(link);
  fs::create_symlink(blob.lexically_relative(make_folder(link.parent_path())), link);
}

void Repository::download(const std::string& url, const std::string& tag, std::int64_t size) const {
  const File partial = File::for_writing(root_ / "blobs" / (tag + ".incomplete"));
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
  with_retries(stop_, fetch_rest, [&] { return partial.size(); });

  if (partial.size() != size || (is_sha256(tag) && sha256_of_file(partial.path(), stop_) != tag)) {
    fs::remove(partial.path());
    fail(Code::kDataLoss, "{} arrived damaged; it has been discarded", url);
  }
  rename_durably(partial.path(), root_ / "blobs" / tag);
}

void Repository::check(const Response& response) const {
  const long status = response.status;
  if (status / 100 == 2) return;
  if (response.header("x-error-code") == "GatedRepo") {
    fail(Code::kPermissionDenied,
         "{0} is gated: ask for access at {1}/{2}, and set hub_token, or HF_TOKEN where the worker "
         "runs",
         id_, settings_.endpoint, page_of(kind_, id_));
  }
  if (status == 401 || status == 403 || status == 404) {
    fail(Code::kNotFound,
         "'{}' is not a folder, and {} does not offer it (HTTP {}); if it is private or gated, set "
         "hub_token, or HF_TOKEN where the worker runs",
         id_, settings_.endpoint, status);
  }
  fail(Code::kUnavailable, "{} answered HTTP {} for {}", settings_.endpoint, status, id_);
}

}  // namespace hone::hub
