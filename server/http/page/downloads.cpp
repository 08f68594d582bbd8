// A link cannot carry a token, so the page first asks for a ticket: its request and its token's
// secret, encrypted, which stand in the link for a minute.

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>

#include "common/base/text.h"
#include "server/http/page/routes.h"
#include "server/http/page/tar.h"
#include "server/http/parameters.h"
#include "server/service/job_queue.h"

namespace hone::server::http {
namespace {

constexpr std::int64_t kTicketSeconds = 60;

// A job's result or checkpoint, or one file of it.
Response download(const Call& call, Parameters wanted) {
  const JobQueue queue(call.server, call.caller);
  const JobId id = wanted.integer("job", 1, INT64_MAX).value_or(0);
  const auto step = wanted.integer("step", 0, INT64_MAX);
  const Files files = step ? queue.checkpoint(id, *step).files() : queue.get(id).result();
  const auto open = [call](const v1::File& file) {
    return BlobAccess(call.server, call.caller, "").read(file.sha256());
  };
  std::string name = fmt::format("job-{}{}", id, step ? fmt::format("-checkpoint-{}", *step) : "");
  Response response;
  if (const auto path = wanted.text("path")) {
    const auto file = std::ranges::find(files, *path, &v1::File::path);
    if (file == files.end()) fail(Code::kNotFound, "job {} has no file {:?}", id, *path);
    response = {"application/octet-stream", open(*file), file->size_bytes()};
    name = fs::path(*path).filename();
    std::ranges::replace_if(
        name, [](char sign) { return !absl::ascii_isalnum(sign) && !std::strchr("._-", sign); },
        '_');
  } else {
    if (files.empty()) fail(Code::kFailedPrecondition, "job {} has no result", id);
    response = tar_of(name, files, open);
    name += ".tar";
  }
  response.headers["Content-Disposition"] = fmt::format("attachment; filename=\"{}\"", name);
  return response;
}

Response issue_ticket(const SecretKey& key, const Request& request) {
  // What is missing is better said on the page.
  download(request.call(), Parameters(request.json()));
  const Json ticket = {
      {"wanted", request.json()},
      {"secret", as_valid_utf8(bearer_secret(request.head.header("authorization")))},
      {"until", timestamp_now().seconds() + kTicketSeconds}};
  return Json{{"url", "downloads/" + absl::WebSafeBase64Escape(key.encrypt(ticket.dump()))}};
}

Json open_ticket(const SecretKey& key, const Head& head) {
  std::string bytes;
  absl::WebSafeBase64Unescape(head.id, &bytes);
  Json ticket = Json::parse(key.decrypt(bytes).value_or(""), nullptr, /*allow_exceptions=*/false);
  if (!ticket.is_object() || ticket.value("until", std::int64_t{0}) < timestamp_now().seconds())
    fail(Code::kUnauthenticated, "the link has expired; download again from the job's page");
  return ticket;
}

}  // namespace

std::vector<Route> download_routes(const SecretKey& key) {
  return {{"POST", "/api/downloads", "ReadFile",
           [&key](Request& request) { return issue_ticket(key, request); }},
          {.method = "GET",
           .pattern = "/downloads/{}",
           .action = "ReadFile",
           .handle =
               [&key](Request& request) {
                 return download(request.call(),
                                 Parameters(open_ticket(key, request.head)["wanted"]));
               },
           .find_secret =
               [&key](const Head& head) {
                 return open_ticket(key, head)["secret"].get<std::string>();
               }}};
}

}  // namespace hone::server::http
