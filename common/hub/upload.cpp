#include "common/hub/upload.h"

#include <absl/strings/escaping.h>

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/formats/model_folder.h"
#include "common/hub/large_file.h"

namespace hone::hub {
namespace {

// By it, the Hub tells text from other files.
constexpr std::size_t kSampleBytes = 512;

std::string reason_in(const net::Response& response) {
  const Json body = Json::parse(response.body, nullptr, /*allow_exceptions=*/false);
  const std::string reason = body.contains("error") && body["error"].is_string()
                                 ? body["error"].get<std::string>()
                                 : response.header("x-error-message");
  return reason.empty() ? "" : fmt::format(": {:.500}", without_controls(reason));
}

}  // namespace

Destination::Destination(Settings settings, const std::string& id, std::string branch,
                         bool is_private, std::stop_token stop)
    : settings_(std::move(settings)), id_(id), branch_(std::move(branch)), stop_(std::move(stop)) {
  if (!is_repository_id(id)) refuse("hub_model_id: '{}' is neither NAME nor OWNER/NAME", id);
  if (settings_.offline) refuse("nothing can be pushed while HF_HUB_OFFLINE is set");
  if (settings_.token.empty() && settings_.login.empty())
    fail(Code::kUnauthenticated,
         "a push needs a token that may write: set HF_TOKEN, or run `hf auth login`");
  if (id.find('/') == std::string::npos)
    id_ = Fields(call({.url = settings_.endpoint + "/api/whoami-v2"}), settings_.endpoint)
              .require<std::string>("name") +
          "/" + id;
  create(is_private);
  if (branch_ != "main") post(url_of("branch"), Json::object(), {409});
}

Json Destination::call(const net::Request& request, std::initializer_list<long> tolerated) const {
  net::Response response;
  net::with_retries(stop_, [&] {
    response = settings_.send(request, stop_);
    if (response.status >= 500)
      fail(Code::kUnavailable, "{} answered HTTP {}{}", settings_.endpoint, response.status,
           reason_in(response));
  });
  if (std::ranges::count(tolerated, response.status) > 0) return nullptr;
  if (response.status == 401 || response.status == 403)
    fail(Code::kPermissionDenied, "{} does not let this token write to {} (HTTP {}{})",
         settings_.endpoint, id_, response.status, reason_in(response));
  if (response.status / 100 != 2)
    fail(Code::kFailedPrecondition, "{} refuses the push to {} (HTTP {}{})", settings_.endpoint,
         id_, response.status, reason_in(response));
  const Json body = Json::parse(response.body, nullptr, /*allow_exceptions=*/false);
  return body.is_object() ? body : Json::object();
}

Json Destination::post(const std::string& url, const Json& body,
                       std::initializer_list<long> tolerated,
                       const std::vector<std::string>& headers) const {
  const std::string text = body.dump();
  return call({.url = url, .method = "POST", .body = text, .headers = headers}, tolerated);
}

std::string Destination::url_of(const std::string& action) const {
  return fmt::format("{}/api/models/{}/{}/{}", settings_.endpoint, id_, action,
                     net::url_escape(branch_));
}

// A token may be allowed to write to one repository, and to make none.
void Destination::create(bool is_private) const {
  const net::Request describe{.url = fmt::format("{}/api/models/{}", settings_.endpoint, id_)};
  Json info = call(describe, {401, 404});
  if (info.is_null()) {
    const fs::path parts = id_;
    post(settings_.endpoint + "/api/repos/create",
         {{"name", parts.filename()},
          {"organization", parts.parent_path()},
          {"visibility", is_private ? "private" : "public"}},
         {409});
    info = call(describe);
  }
  if (is_private && info["private"] != true)
    fail(Code::kFailedPrecondition,
         "{} is public; set hub_private_repo to false to publish the model there", id_);
  if (!is_private && info["private"] == true)
    settings_.warn(
        fmt::format("{} stays private, as hub_private_repo counts only for a new repository", id_));
}

void Destination::send_to_lfs(const std::string& path, const fs::path& file,
                              const Json& object) const {
  const Json batch = post(fmt::format("{}/{}.git/info/lfs/objects/batch", settings_.endpoint, id_),
                          {{"operation", "upload"},
                           {"transfers", {"basic", "multipart"}},
                           {"objects", Json::array({object})},
                           {"hash_algo", "sha256"},
                           {"ref", {{"name", branch_}}}},
                          {}, lfs_headers());
  const Json& answer = batch.at("objects").at(0);
  if (answer.contains("error"))
    fail(Code::kFailedPrecondition, "{} refuses {}: {}", settings_.endpoint, path,
         answer["error"].at("message").dump());
  const Json actions = answer.value("actions", Json());
  if (actions.is_null()) return;
  settings_.inform(fmt::format("uploading {} ({})", path, format_bytes(object["size"])));
  const std::string hash = object["oid"];
  const fs::path records = make_private_folder(user_cache_folder() / "uploads");
  send_large_file(file, hash, actions.at("upload"),
                  records / sha256(settings_.endpoint + id_ + hash), stop_);
  if (!actions.contains("verify")) return;
  // A mirror may name the Hub's own host, which is not to get a token that was meant for the
  // mirror.
  const std::string url = actions["verify"].at("href");
  post(settings_.endpoint + url.substr(std::min(url.find("/" + id_), url.size())), object);
}

Json Destination::add(const std::string& path, const fs::path& file) const {
  const File source = File::for_reading(file);
  const Json described = {{"path", path},
                          {"size", source.size()},
                          {"sample", absl::Base64Escape(source.read(0, kSampleBytes))}};
  const Json mode =
      post(url_of("preupload"), {{"files", Json::array({described})}}).at("files").at(0);
  if (mode.value("shouldIgnore", false))
    fail(Code::kFailedPrecondition, "the .gitignore of {} leaves out {}", id_, path);
  const Json present = mode.value("oid", Json());
  if (mode.at("uploadMode") == "lfs" && source.size() > 0) {
    Json object = {{"oid", sha256_of_file(file, stop_)}, {"size", source.size()}};
    if (present == object["oid"]) return nullptr;
    send_to_lfs(path, file, object);
    object.update({{"path", path}, {"algo", "sha256"}});
    return {{"key", "lfsFile"}, {"value", object}};
  }
  const std::string content = read_file(file);
  if (present == sha1(fmt::format("blob {}{}{}", content.size(), '\0', content))) return nullptr;
  return {{"key", "file"},
          {"value",
           {{"path", path}, {"encoding", "base64"}, {"content", absl::Base64Escape(content)}}}};
}

std::string Destination::commit(const std::map<std::string, fs::path>& files,
                                const std::string& summary,
                                const std::function<bool(const std::string&)>& is_outdated) const
    try {
  std::string lines;
  for (const auto& [path, file] : files) {
    if (const Json line = add(path, file); !line.is_null()) lines += line.dump() + "\n";
  }
  for (const Json& present : call({.url = url_of("revision")}).value("siblings", Json::array())) {
    const std::string path = present.at("rfilename");
    if (!files.contains(path) && is_outdated(path))
      lines += Json{{"key", "deletedFile"}, {"value", {{"path", path}}}}.dump() + "\n";
  }
  if (lines.empty()) {
    settings_.inform(id_ + " has these very files already");
  } else {
    lines.insert(
        0, Json{{"key", "header"}, {"value", {{"summary", summary}, {"description", ""}}}}.dump() +
               "\n");
    call({.url = url_of("commit"),
          .method = "POST",
          .body = lines,
          .headers = {"Content-Type: application/x-ndjson"}});
  }
  return fmt::format("{}/{}{}", settings_.endpoint, id_,
                     branch_ == "main" ? "" : "/tree/" + net::url_escape(branch_));
} catch (const Json::exception& error) {
  fail(Code::kFailedPrecondition, "{} does not answer as the Hub does: {}", settings_.endpoint,
       describe(error));
}

}  // namespace hone::hub
