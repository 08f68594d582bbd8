// What the four programs' `main` functions share.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>

namespace hone {

// Parses the flags into `app` and runs `body`. In their names `-` and `_` are the same, and a flag
// that is not given is taken from its variable: HONE_DATA_DIR for `--data_dir`. A flag that is not
// `configurable` has none. Returns the exit status; an exception becomes one line on stderr.
int run_program(CLI::App& app, int argc, char** argv, const std::function<int()>& body);

// Adds `--log_level` and `--log_format`, for the program's own log on stderr.
void add_log_flags(CLI::App& app);

// For a flag that takes a number of bytes, such as 20GiB.
CLI::Validator as_bytes();

}  // namespace hone
