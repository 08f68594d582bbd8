// A program's own log, on stderr.
#pragma once

#include <string>
#include <vector>

namespace hone {

void start_log(const std::string& program);
// From now on, an entry has no time and no level.
void log_messages_alone();
// From now on, each entry is a JSON object on one line.
void log_as_json();
// The program's last words.
void log_failure(const std::string& message);
// The flags that make a child process log as this one does.
std::vector<std::string> log_flags();

}  // namespace hone
