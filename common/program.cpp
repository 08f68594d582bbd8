#include "common/program.h"

#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <csignal>

#include "common/error.h"
#include "hone/build_settings.h"

namespace hone {
namespace {

constexpr int kInterrupted = 130;

// In reverse order, as CLI11 takes them.
std::vector<std::string> normalised_arguments(int argc, char** argv) {
  std::vector<std::string> arguments(argv + 1, argv + argc);
  for (std::string& argument : arguments) {
    if (!argument.starts_with("--")) continue;
    std::replace(argument.begin() + 2, std::ranges::find(argument, '='), '-', '_');
  }
  std::ranges::reverse(arguments);
  return arguments;
}

}  // namespace

int run_program(CLI::App& app, int argc, char** argv, const std::function<int()>& body) {
  std::signal(SIGPIPE, SIG_IGN);
  spdlog::set_default_logger(spdlog::stderr_color_mt(app.get_name()));
  app.set_version_flag("--version", HONE_VERSION);
  try {
    app.parse(normalised_arguments(argc, argv));
    return body();
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  } catch (const std::exception& exception) {
    const Error error = to_error(exception);
    fmt::print(stderr, "{}: {}\n", app.get_name(), error.what());
    return error.code() == Code::kCancelled ? kInterrupted : 1;
  }
}

void add_log_level_flag(CLI::App& app) {
  const auto set = [](const std::string& name) {
    spdlog::set_level(spdlog::level::from_str(name));
  };
  app.add_option_function<std::string>("--log_level", set, "The least severe level to log (info)")
      ->check(CLI::IsMember({"debug", "info", "warning", "error"}));
}

}  // namespace hone
