#include "server/http/exchange.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <gnutls/gnutls.h>
#include <poll.h>
#include <unistd.h>

#include "common/base/limits.h"
#include "common/base/socket_owner.h"
#include "common/base/text.h"
#include "server/http/browser_guard.h"

namespace hone::server::http {
namespace {

constexpr std::size_t kBlockBytes = 64 << 10;
// A client that is still sending may never read its error, so this much of its body is let pass.
constexpr std::int64_t kMostDiscarded = 2 * std::int64_t{limits::kRequestBytes};

Strings values_of(MHD_Connection* connection, MHD_ValueKind kind) {
  Strings values;
  const auto add = [](void* into, MHD_ValueKind of, const char* name, const char* value) {
    static_cast<Strings*>(into)->emplace(of == MHD_HEADER_KIND ? absl::AsciiStrToLower(name) : name,
                                         value ? value : "");
    return MHD_YES;
  };
  MHD_get_connection_values(connection, kind, add, &values);
  return values;
}

bool has_trusted_certificate(MHD_Connection* connection) {
  auto* session = static_cast<gnutls_session_t>(
      MHD_get_connection_info(connection, MHD_CONNECTION_INFO_GNUTLS_SESSION)->tls_session);
  unsigned faults = 0;
  return gnutls_certificate_verify_peers2(session, &faults) == 0 && faults == 0;
}

bool is_of_own_account(int socket) {
  const auto end_of = [&](decltype(::getsockname) ask) -> std::optional<SocketAddress> {
    sockaddr_storage address{};
    socklen_t size = sizeof address;
    auto* any = reinterpret_cast<sockaddr*>(&address);
    return ask(socket, any, &size) == 0 ? SocketAddress::of(any) : std::nullopt;
  };
  const auto theirs = end_of(::getpeername);
  const auto ours = end_of(::getsockname);
  return theirs && ours && socket_owner(*theirs, *ours) == ::geteuid();
}

bool has_hung_up(int socket) {
  pollfd watched{socket, POLLRDHUP, 0};
  return ::poll(&watched, 1, 0) > 0;
}

ApiError too_large() {
  return {413, fmt::format("a body may have {}, unless it is a file",
                           format_bytes(limits::kRequestBytes))};
}

Response response_to(const ApiError& error) {
  Response response(error.to_json());
  response.status = error.status;
  if (error.status == 401) response.headers["WWW-Authenticate"] = "Bearer";
  // OpenAI's clients would repeat the request.
  if (error.status == 409) response.headers["X-Should-Retry"] = "false";
  return response;
}

}  // namespace

int socket_of(MHD_Connection* connection) {
  return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

Exchange::Exchange(const Setting& setting, MHD_Connection* connection, const char* method,
                   const char* path)
    : connection_(connection) {
  attempt([&] {
    request_.head = {as_valid_utf8(method), as_valid_utf8(path),
                     values_of(connection, MHD_GET_ARGUMENT_KIND),
                     values_of(connection, MHD_HEADER_KIND)};
    if (!absl::SimpleAtoi(request_.head.header("content-length"), &declared_bytes_))
      declared_bytes_ = 0;
    admit(setting);
    expect_body();
  });
}

void Exchange::attempt(const std::function<void()>& work) {
  if (failure_) return;
  try {
    work();
  } catch (const std::exception& exception) {
    log_failure(route_name(), to_error(exception));
    if (!failure_) failure_ = ApiError::of(exception);
  }
}

void Exchange::admit(const Setting& setting) {
  Head& head = request_.head;
  if (setting.needs_certificate && !has_trusted_certificate(connection_))
    fail(Code::kPermissionDenied, "this server needs a certificate that its authority has signed");
  route_ = &find_route(setting.routes, head);
  require_own_site(head, route_->pattern == "/");
  if (setting.authorizer.is_open()) require_local_name(head);
  if (route_->action.empty()) return;
  const int socket = socket_of(connection_);
  request_.admitted.emplace(setting.authorizer.admit(
      route_->action, {.secret = route_->find_secret ? route_->find_secret(head)
                                                     : bearer_secret(head.header("authorization")),
                       .is_own_account = [socket] { return is_of_own_account(socket); },
                       .has_left = [socket] { return has_hung_up(socket); }}));
}

void Exchange::expect_body() {
  if (route_->file_field.empty()) {
    if (declared_bytes_ > limits::kRequestBytes) throw too_large();
    return;
  }
  const auto take = [](void* self, MHD_ValueKind, const char* name, const char* file_name,
                       const char*, const char*, const char* data, std::uint64_t offset,
                       std::size_t size) {
    auto& exchange = *static_cast<Exchange*>(self);
    exchange.attempt(
        [&] { exchange.take_field(name ? name : "", file_name, offset, {data, size}); });
    return exchange.failure_ ? MHD_NO : MHD_YES;
  };
  if (request_.head.header("content-type").starts_with("multipart/form-data"))
    form_.reset(MHD_create_post_processor(connection_, kBlockBytes, take, this));
  if (!form_) refuse("the body must be multipart/form-data");
  request_.file.emplace(request_.call(), declared_bytes_);
}

void Exchange::take_field(const char* name, const char* file_name, std::uint64_t offset,
                          std::string_view bytes) {
  constexpr std::size_t kMostFields = 16;
  constexpr std::size_t kLongestField = 4096;
  if (name != route_->file_field) {
    const std::string& value = request_.fields[as_valid_utf8(name)] += bytes;
    if (value.size() > kLongestField || request_.fields.size() > kMostFields)
      refuse("the form's other fields are too long; its file belongs in `{}`", route_->file_field);
    return;
  }
  if (std::cmp_not_equal(offset, request_.file->size())) refuse("the form may have only one file");
  request_.file_name = file_name && *file_name ? file_name : "upload";
  request_.file->append(bytes);
}

bool Exchange::is_hopeless() const {
  return failure_ && std::max(declared_bytes_, discarded_bytes_) > kMostDiscarded &&
         (discarded_bytes_ == 0 || declared_bytes_ == 0);
}

void Exchange::receive(std::string_view bytes) {
  attempt([&] {
    if (form_) {
      if (MHD_post_process(form_.get(), bytes.data(), bytes.size()) != MHD_YES)
        refuse("the form is malformed");
    } else if (!route_->action.empty()) {
      request_.body += bytes;
      if (std::ssize(request_.body) > limits::kRequestBytes) throw too_large();
    } else {
      refuse("this request takes no body");
    }
  });
  if (failure_) discarded_bytes_ += std::ssize(bytes);
}

ssize_t Exchange::read_stream(std::span<char> room) {
  if (chunk_sent_ == chunk_.size()) {
    std::optional<std::string> next;
    attempt([&] {
      if (request_.admitted) request_.call().require_present();
      next = response_.stream();
    });
    if (failure_) status_ = failure_->status;
    if (!next)
      return failure_ ? MHD_CONTENT_READER_END_WITH_ERROR : MHD_CONTENT_READER_END_OF_STREAM;
    chunk_ = *std::move(next);
    chunk_sent_ = 0;
  }
  const std::size_t size = chunk_.copy(room.data(), room.size(), chunk_sent_);
  chunk_sent_ += size;
  return static_cast<ssize_t>(size);
}

MHD_Result Exchange::respond() {
  attempt([&] {
    if (form_ && MHD_destroy_post_processor(form_.release()) != MHD_YES)
      refuse("the form is cut off");
    if (request_.file && request_.file_name.empty())
      throw ApiError(400, route_->file_field + " is missing, or empty", route_->file_field);
    response_ = route_->handle(request_);
  });
  if (failure_) response_ = response_to(*failure_);
  request_.file.reset();
  status_ = response_.status;

  const auto read = [](void* self, std::uint64_t, char* room, std::size_t size) {
    return static_cast<Exchange*>(self)->read_stream({room, size});
  };
  const std::unique_ptr<MHD_Response, void (*)(MHD_Response*)> sent(
      response_.stream
          ? MHD_create_response_from_callback(response_.size ? *response_.size : MHD_SIZE_UNKNOWN,
                                              kBlockBytes, read, this, nullptr)
          : MHD_create_response_from_buffer(response_.body.size(), response_.body.data(),
                                            MHD_RESPMEM_PERSISTENT),
      MHD_destroy_response);
  if (!sent) return MHD_NO;
  response_.headers["Content-Type"] = response_.type;
  response_.headers.insert(guarding_headers().begin(), guarding_headers().end());
  for (const auto& [name, value] : response_.headers)
    MHD_add_response_header(sent.get(), name.c_str(), value.c_str());
  return MHD_queue_response(connection_, status_, sent.get());
}

}  // namespace hone::server::http
