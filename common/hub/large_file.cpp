#include "common/hub/large_file.h"

#include <absl/strings/numbers.h>

#include "common/net/http.h"

namespace hone::hub {
namespace {

// Its URL is signed, so no token goes with it.
net::Response send_to_storage(const net::Request& request, const fs::path& file,
                              const std::stop_token& stop) {
  net::Response response;
  net::with_retries(stop, [&] {
    response = net::send(request, stop);
    if (response.status / 100 == 2) return;
    fail(response.status >= 500 || response.status == 429 ? Code::kUnavailable
                                                          : Code::kFailedPrecondition,
         "the Hub's storage answered HTTP {} for {}", response.status, file.filename().string());
  });
  return response;
}

net::Response put_bytes(const std::string& url, std::string_view bytes, const fs::path& file,
                        const std::stop_token& stop) {
  return send_to_storage(
      {.url = url, .method = "PUT", .body = bytes, .headers = {"Content-Type:", "Expect:"}}, file,
      stop);
}

// `state` has the action, and the `parts` that have arrived.
void send_parts(const fs::path& file, const std::string& sha256, Json state, const fs::path& record,
                const std::stop_token& stop) {
  const MappedFile content(file);
  const Json header = state.at("header");
  const Json& size = header.at("chunk_size");
  std::size_t part_bytes = 0;
  if (!absl::SimpleAtoi(size.is_string() ? size.get<std::string>() : size.dump(), &part_bytes) ||
      part_bytes == 0)
    fail(Code::kFailedPrecondition, "the Hub asks for parts of {} bytes", size.dump());
  std::map<std::size_t, std::string> urls;
  for (const auto& [key, url] : header.items()) {
    if (std::size_t number = 0; absl::SimpleAtoi(key, &number)) urls[number] = url;
  }
  if (urls.size() != (content.bytes().size() + part_bytes - 1) / part_bytes)
    fail(Code::kFailedPrecondition, "the Hub asks for {} parts of {}, which do not add up",
         urls.size(), file.filename().string());

  for (std::size_t number = 0; const auto& [key, url] : urls) {
    if (++number <= state["parts"].size()) continue;
    const net::Response response =
        put_bytes(url, content.bytes().substr((number - 1) * part_bytes, part_bytes), file, stop);
    content.release();
    state["parts"].push_back({{"partNumber", number}, {"etag", response.header("etag")}});
    write_json(record, state);
  }
  const std::string completion = Json{{"oid", sha256}, {"parts", state["parts"]}}.dump();
  send_to_storage(
      {.url = state.at("href"), .method = "POST", .body = completion, .headers = lfs_headers()},
      file, stop);
  fs::remove(record);
}

}  // namespace

void send_large_file(const fs::path& file, const std::string& sha256, const Json& action,
                     const fs::path& record, const std::stop_token& stop) {
  if (!action.value("header", Json()).contains("chunk_size")) {
    put_bytes(action.at("href"), MappedFile(file).bytes(), file, stop);
    return;
  }
  try {
    if (fs::exists(record)) return send_parts(file, sha256, read_json(record), record, stop);
  } catch (const Error& error) {
    if (error.code() == Code::kUnavailable || error.code() == Code::kCancelled) throw;
  }
  send_parts(file, sha256, action, record, stop);
}

}  // namespace hone::hub
