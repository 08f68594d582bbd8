#include "common/net/http.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <curl/curl.h>
#include <spdlog/spdlog.h>

#include <array>
#include <exception>
#include <memory>
#include <regex>

#include "common/base/error.h"
#include "common/base/progress.h"
#include "common/base/stop.h"
#include "common/base/text.h"
#include "hone/build_settings.h"

namespace hone::net {
namespace {

using Curl = std::unique_ptr<CURL, void (*)(CURL*)>;

struct Transfer {
  CURL* curl;
  const Request& request;
  const std::stop_token& stop;
  Response response;
  std::exception_ptr sink_error;
};

// A query may hold a signature.
std::string without_query(const std::string& url) { return url.substr(0, url.find('?')); }

std::size_t on_header(char* data, std::size_t /*one*/, std::size_t size, Transfer* transfer) {
  const std::string line(data, size);
  if (const std::size_t colon = line.find(':'); colon != std::string::npos) {
    transfer->response.headers[absl::AsciiStrToLower(line.substr(0, colon))] =
        std::string(absl::StripAsciiWhitespace(line.substr(colon + 1)));
  }
  return size;
}

std::size_t on_body(char* data, std::size_t /*one*/, std::size_t size, Transfer* transfer) {
  long status = 0;
  curl_easy_getinfo(transfer->curl, CURLINFO_RESPONSE_CODE, &status);
  try {
    if (transfer->request.sink && status / 100 == 2) {
      transfer->request.sink(status, {data, size});
    } else {
      constexpr std::size_t kLongestBody = 256 << 20;
      curl_off_t whole = 0;
      curl_easy_getinfo(transfer->curl, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &whole);
      transfer->response.body.reserve(std::clamp<curl_off_t>(whole, 0, kLongestBody));
      if (transfer->response.body.append(data, size).size() > kLongestBody)
        refuse("the answer of {} is longer than {}", without_query(transfer->request.url),
               format_bytes(kLongestBody));
    }
    return size;
  } catch (...) {
    transfer->sink_error = std::current_exception();
    return 0;
  }
}

int on_progress(Transfer* transfer, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  // A transfer that stands still ends by its own timeout.
  note_progress();
  return transfer->stop.stop_requested() ? 1 : 0;
}

// libcurl reads the other proxy variables itself, and none of these.
void apply_environment(CURL* curl, const std::string& url) {
  for (const char* name : {"CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"}) {
    if (const auto file = environment(name)) curl_easy_setopt(curl, CURLOPT_CAINFO, file->c_str());
  }
  if (const auto folder = environment("SSL_CERT_DIR")) {
    curl_easy_setopt(curl, CURLOPT_CAPATH, folder->c_str());
  }
  const auto proxy = environment("HTTP_PROXY");
  if (proxy && url.starts_with("http:") && !environment("http_proxy")) {
    curl_easy_setopt(curl, CURLOPT_PROXY, proxy->c_str());
  }
}

void set_timeouts(CURL* curl, const Request& request) {
  long patience = request.stall_seconds.value_or(0);
  if (!request.stall_seconds &&
      !absl::SimpleAtoi(environment("HF_HUB_DOWNLOAD_TIMEOUT").value_or("60"), &patience)) {
    refuse("HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds");
  }
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, request.connect_seconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, patience);
}

Curl make_curl() {
  static const CURLcode kStarted = curl_global_init(CURL_GLOBAL_DEFAULT);
  Curl curl(kStarted == CURLE_OK ? curl_easy_init() : nullptr, curl_easy_cleanup);
  if (!curl) fail(Code::kInternal, "libcurl did not start");
  return curl;
}

}  // namespace

std::string Response::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

Response send(const Request& request, const std::stop_token& stop) {
  // It is taken out while it is in use, as a sink may send a request of its own.
  thread_local Curl kept(nullptr, curl_easy_cleanup);
  Curl owner = request.keeps_connection && kept ? std::move(kept) : make_curl();
  CURL* curl = owner.get();
  Transfer transfer{curl, request, stop, {}, {}};
  std::array<char, CURL_ERROR_SIZE> detail{};

  curl_easy_setopt(curl, CURLOPT_URL, request.url.c_str());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "hone/" HONE_VERSION);
  curl_easy_setopt(curl, CURLOPT_NOBODY, request.headers_only ? 1L : 0L);
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
  set_timeouts(curl, request);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  if (request.offset > 0) {
    curl_easy_setopt(curl, CURLOPT_RANGE, fmt::format("{}-", request.offset).c_str());
  }
  if (!request.login.empty()) {
    std::string url = request.url;
    curl_easy_setopt(curl, CURLOPT_URL,
                     url.insert(url.find("://") + 3, request.login + "@").c_str());
  } else if (!request.token.empty()) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, request.token.c_str());
  }
  if (!request.method.empty()) {
    curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, request.method.c_str());
    curl_easy_setopt(curl, CURLOPT_POSTREDIR, static_cast<long>(CURL_REDIR_POST_ALL));
    curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE,
                     static_cast<curl_off_t>(request.body.size()));
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, request.body.empty() ? "" : request.body.data());
  }
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl_slist_free_all);
  for (const std::string& header : request.headers)
    headers.reset(curl_slist_append(headers.release(), header.c_str()));
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  apply_environment(curl, request.url);

  const CURLcode result = curl_easy_perform(curl);
  if (transfer.sink_error) std::rethrow_exception(transfer.sink_error);
  throw_if_stopped(stop);
  if (result != CURLE_OK) {
    fail(Code::kUnavailable, "cannot {} {}: {}", request.method.empty() ? "fetch" : "send to",
         without_query(request.url), detail[0] ? detail.data() : curl_easy_strerror(result));
  }
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &transfer.response.status);
  curl_easy_reset(curl);
  if (request.keeps_connection) kept = std::move(owner);
  return transfer.response;
}

void with_retries(const std::stop_token& stop, const std::function<void()>& work,
                  const std::function<std::int64_t()>& progress) {
  constexpr int kTries = 4;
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
    sleep_for(failures * failures * std::chrono::milliseconds(200), stop);
  }
}

std::string take_login(std::string& url) {
  static const std::regex kWithLogin("([^/]+://)([^/]*)@(.*)");
  std::smatch parts;
  if (!std::regex_match(url, parts, kWithLogin)) return "";
  std::string login = parts[2];
  url = parts.format("$1$3");
  return login;
}

std::string url_escape(const std::string& text) {
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl_easy_escape(make_curl().get(), text.c_str(), 0), curl_free);
  return escaped.get();
}

}  // namespace hone::net
