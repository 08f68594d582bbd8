#include "common/base/program.h"

#include <absl/strings/ascii.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <csignal>

#include "common/base/error.h"
#include "common/base/log.h"
#include "common/base/text.h"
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

// Only the chosen command reads its variables: the others may share its options' storage.
void read_variables(CLI::App& app) {
  for (CLI::Option* option : app.get_options()) {
    if (option->get_lnames().empty() || !option->get_configurable()) continue;
    option->envname("HONE_" + absl::AsciiStrToUpper(option->get_lnames().front()));
  }
  for (CLI::App* command : app.get_subcommands([](CLI::App*) { return true; })) {
    command->preparse_callback([command](std::size_t) { read_variables(*command); });
  }
}

int parse_and_run(CLI::App& app, std::vector<std::string> arguments,
                  const std::function<int()>& body) {
  const std::string first = arguments.empty() ? "" : arguments.back();
  try {
    app.parse(std::move(arguments));
  } catch (const CLI::Success& help) {
    return app.exit(help);
  } catch (const CLI::ParseError& error) {
    if (!app.get_subcommands().empty() || first.empty() || first.starts_with('-'))
      refuse("{}; see --help", error.what());
    std::vector<std::string> commands;
    for (const CLI::App* command : app.get_subcommands({})) commands.push_back(command->get_name());
    const std::string advice = suggestion(first, commands);
    refuse("there is no command '{}'{}", first, advice.empty() ? "; see --help" : advice);
  }
  return body();
}

}  // namespace

int run_program(CLI::App& app, int argc, char** argv, const std::function<int()>& body) {
  std::signal(SIGPIPE, SIG_IGN);
  // Past a limit on the size of files, a write then fails as it does on a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  start_log(app.get_name());
  read_variables(app);
  app.set_version_flag("--version", HONE_VERSION);
  try {
    const int status = parse_and_run(app, normalised_arguments(argc, argv), body);
    if (std::fflush(stdout) != 0 || std::ferror(stdout)) fail_with_errno("cannot write the output");
    return status;
  } catch (const std::exception& exception) {
    const Error error = to_error(exception);
    log_failure(error.what());
    return error.code() == Code::kCancelled ? kInterrupted : 1;
  }
}

CLI::Validator as_bytes() { return CLI::AsSizeValue(/*kb_is_1000=*/true).description("SIZE"); }

void add_log_flags(CLI::App& app) {
  const auto set = [](const std::string& name) {
    spdlog::set_level(spdlog::level::from_str(name));
  };
  app.add_option_function<std::string>("--log_level", set, "The least severe level to log (info)")
      ->check(CLI::IsMember({"debug", "info", "warning", "error"}));
  const auto choose = [](const std::string& format) {
    if (format == "json") log_as_json();
  };
  app.add_option_function<std::string>("--log_format", choose, "How to log (text)")
      ->check(CLI::IsMember({"text", "json"}));
}

}  // namespace hone
