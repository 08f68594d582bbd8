#include <absl/strings/ascii.h>
#include <unistd.h>

#include "client/cli/commands.h"
#include "client/cli/present.h"
#include "common/base/machine.h"
#include "common/base/nvml.h"
#include "common/base/text.h"
#include "common/hub/repository.h"
#include "common/tasks/devices.h"

namespace hone::cli {
namespace {

// What LibTorch is built for, and the first driver that runs it.
constexpr int kCudaVersion = 13000;
constexpr int kFirstDriver = 580;
// A mid-sized model with one checkpoint.
constexpr std::int64_t kLittleRoom = std::int64_t{20} << 30;

// A note is something that may be as the user wants it.
struct Finding {
  std::string status;
  std::string text;
  std::string fix;
};

Finding good(const std::string& text) { return {"ok", text, ""}; }
Finding note(const std::string& text, const std::string& fix) { return {"note", text, fix}; }
Finding fault(const std::string& text, const std::string& fix) { return {"problem", text, fix}; }

Finding check_driver() try {
  const Nvml nvml;
  const std::string text =
      fmt::format("NVIDIA {}, which runs CUDA up to {}.{}", nvml.driver_version(),
                  nvml.cuda_version() / 1000, nvml.cuda_version() % 1000 / 10);
  if (nvml.cuda_version() >= kCudaVersion) return good(text);
  return fault(text, fmt::format("install driver {} or later", kFirstDriver));
} catch (const Error& error) {
  return note(error.what(),
              fmt::format("to train on a GPU here, install driver {} or later and reboot; in a "
                          "container, pass the GPUs in",
                          kFirstDriver));
}

Finding check_devices(bool has_driver) try {
  std::vector<std::string> names;
  for (const LocalDevice& found : find_accelerators()) {
    const v1::Device& device = found.offered;
    names.push_back(fmt::format("{} ({}, {})", device.id(), device.description(),
                                format_bytes(device.memory_bytes())));
  }
  const bool misses_gpus = names.empty() && has_driver;
  names.push_back(fmt::format("cpu ({} cores, {})", usable_cores(), format_bytes(usable_memory())));
  const std::string text = fmt::to_string(fmt::join(names, ", "));
  if (!misses_gpus) return good(text);
  return fault("only " + text,
               "check CUDA_VISIBLE_DEVICES, and that this is not a build without CUDA");
} catch (const Error& error) {
  if (error.code() == Code::kNotFound) {
    return note("the trainer is not installed",
                "jobs need a server; `hone run` needs the worker's package");
  }
  return fault(error.what(),
               "run `hone-trainer --version` to see what it lacks, or install it again");
}

Finding check_disk(const fs::path& folder, const std::string& setting) {
  fs::path existing = folder;
  for (std::error_code unknown; !fs::exists(existing, unknown);) existing = existing.parent_path();
  if (::access(existing.c_str(), W_OK) != 0) {
    return note(folder.string() + " cannot be written", "choose another place with " + setting);
  }
  const auto room = static_cast<std::int64_t>(fs::space(existing).available);
  const std::string text = fmt::format("{} has {} free", folder.string(), format_bytes(room));
  return room >= kLittleRoom ? good(text)
                             : note(text, "free some, or choose another place with " + setting);
}

Finding check_hub(const hub::Settings& hub, const std::stop_token& stop) try {
  if (hub.offline)
    return note("HF_HUB_OFFLINE is set", "unset it for models that are not in the cache");
  const long status =
      net::send({.url = hub.endpoint + "/api/whoami-v2", .token = hub.token, .login = hub.login},
                stop)
          .status;
  if (status >= 500)
    return fault(fmt::format("{} answers HTTP {}", hub.endpoint, status), "try again later");
  if (hub.token.empty())
    return good(hub.endpoint + " answers; without HF_TOKEN, only public models");
  if (status == 401)
    return fault(hub.endpoint + " does not accept the token", "set HF_TOKEN to a valid one");
  return good(hub.endpoint + (status == 200 ? " accepts the token" : " answers"));
} catch (const Error& error) {
  if (error.code() != Code::kUnavailable) throw;
  return fault(error.what(),
               "check HF_ENDPOINT, HTTPS_PROXY and SSL_CERT_FILE, or set HF_HUB_OFFLINE=1");
}

Finding check_server(const Options& options) try {
  const client::Client client = connect(options);
  const v1::Token caller = client.caller();
  const std::string text =
      caller.name().empty()
          ? options.server + " admits you without a token"
          : fmt::format("{} knows you as {} ({})", options.server, caller.user(),
                        absl::AsciiStrToLower(v1::Token::Role_Name(caller.role())));
  if (caller.role() == v1::Token::WORKER) return good(text);
  const std::size_t workers = client.workers().size();
  if (workers > 0) return good(fmt::format("{}; workers: {}", text, workers));
  return note(text + ", and has no worker", "start hone-worker, or jobs will wait");
} catch (const Error& error) {
  if (error.code() == Code::kCancelled) throw;
  if (error.code() != Code::kUnavailable)
    return fault(error.what(), "ask the server's admin for credentials");
  if (options.server_is_named)
    return fault(error.what(), "check the address, the firewall and --credentials");
  return note(error.what(), "`hone run` needs no server");
}

}  // namespace

void doctor(const Options& options) {
  if (!options.device.empty()) return doctor_device(options);
  Json json = Json::array();
  int problems = 0;
  const auto tell = [&](const char* subject, const Finding& finding) {
    problems += finding.status == "problem" ? 1 : 0;
    json.push_back({{"check", subject},
                    {"status", finding.status},
                    {"text", finding.text},
                    {"fix", finding.fix}});
    if (options.json) return;
    fmt::print("{:8} {:8} {}\n", finding.status, subject, finding.text);
    if (!finding.fix.empty()) fmt::print("{:17} -> {}\n", "", finding.fix);
    std::fflush(stdout);
  };

  const hub::Settings hub = hub::Settings::from_environment();
  const Finding driver = check_driver();
  tell("driver", driver);
  tell("devices", check_devices(driver.status == "ok"));
  tell("disk", check_disk(fs::current_path(), "--output_dir or --work_dir"));
  tell("cache", check_disk(hub.cache, "HF_HOME"));
  tell("hub", check_hub(hub, options.stop));
  tell("server", check_server(options));
  if (options.json) print_json(json);
  if (problems > 0) fail(Code::kFailedPrecondition, "problems found: {}", problems);
}

}  // namespace hone::cli
