// What the four programs' `main` functions share.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>

namespace hone {

// Parses the flags into `app`, taking `-` and `_` in their names as the same, and runs `body`.
// Returns the exit status; an exception becomes one line on stderr.
int run_program(CLI::App& app, int argc, char** argv, const std::function<int()>& body);

// Adds `--log_level`, for the program's own log on stderr.
void add_log_level_flag(CLI::App& app);

}  // namespace hone
