// The commands that change who may call a server, and who works for it.
#include <absl/strings/ascii.h>
#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include "client/cli/commands.h"
#include "client/cli/present.h"
#include "common/base/hash.h"
#include "common/base/stop.h"
#include "common/base/text.h"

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

void limit_user(const Options& options) {
  if (!options.max_devices && !options.undo) refuse("give --max_devices, or --undo");
  const v1::User user = connect(options).limit_user(options.name, options.max_devices);
  if (options.json) print_json(to_json(user));
  spdlog::info(
      "{} may hold {}", short_name(user.name()),
      user.has_max_devices() ? counted(user.max_devices(), "device") : "any number of devices");
}

void share(const Options& options) {
  const v1::Job job = connect(options).share(options.job, options.users, options.undo);
  if (options.json) print_json(job_to_json(job));
  spdlog::info("job {} is shared with {}", short_name(job.name()),
               job.readers().empty() ? "nobody" : fmt::to_string(fmt::join(job.readers(), ", ")));
}

void revoke_token(const Options& options) {
  const v1::Token token = connect(options).revoke_token(options.name);
  if (options.json) print_json(to_json(token));
  spdlog::info("token {} of {} is revoked", short_name(token.name()), token.user());
}

}  // namespace hone::cli
