// The commands that change who may call a server, and who works for it.
#include <absl/strings/ascii.h>
#include <spdlog/spdlog.h>

#include "client/cli/commands.h"
#include "client/cli/present.h"
#include "common/base/hash.h"
#include "common/base/stop.h"

namespace hone::cli {

using client::short_name;

void drain(const Options& options) {
  const client::Client client = connect(options);
  v1::Worker worker = client.drain(options.name, options.undo);
  const std::string name = worker.name();
  spdlog::info("{} takes {}", short_name(name), options.undo ? "jobs again" : "no more jobs");
  while (options.wait && !worker.jobs().empty()) {
    sleep_for(std::chrono::milliseconds(250), options.stop);
    const std::vector<v1::Worker> all = client.workers();
    const auto found = std::ranges::find(all, name, &v1::Worker::name);
    if (found == all.end()) fail(Code::kUnavailable, "{} is no longer connected", short_name(name));
    worker = *found;
  }
  if (options.json) print_json(to_json(worker));
}

void create_token(const Options& options) {
  v1::Token::Role role{};
  v1::Token::Role_Parse(absl::AsciiStrToUpper(options.role), &role);
  const bool to_folder = !options.output_dir.empty();
  if (to_folder && !list_folder(make_private_folder(options.output_dir)).empty()) {
    refuse("{} is not empty; choose another folder", options.output_dir);
  }

  const std::string secret = make_secret();
  const v1::Token token =
      connect(options).create_token(options.name, role, secret, options.max_priority);
  Json json = to_json(token);
  if (to_folder) {
    rpc::Credentials{.authority = endpoint_of(options).credentials.authority,
                     .token = secret + "\n"}
        .write(options.output_dir);
  } else {
    json["secret"] = secret;
  }
  spdlog::info(
      "token {} is for {}; {}", short_name(token.name()), token.user(),
      to_folder ? options.output_dir + " is their --credentials" : "its secret is shown only now");
  if (options.json) {
    print_json(json);
  } else if (!to_folder) {
    fmt::print("{}\n", secret);
  }
}

void revoke_token(const Options& options) {
  const v1::Token token = connect(options).revoke_token(options.name);
  if (options.json) print_json(to_json(token));
  spdlog::info("token {} of {} is revoked", short_name(token.name()), token.user());
}

}  // namespace hone::cli
