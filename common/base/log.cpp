#include "common/base/log.h"

#include <google/protobuf/util/time_util.h>
#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include "common/base/jobs.h"
#include "common/base/json.h"
#include "common/base/text.h"

namespace hone {
namespace {

bool is_json = false;

class JsonFormatter final : public spdlog::formatter {
 public:
  void format(const spdlog::details::log_msg& entry, spdlog::memory_buf_t& out) override {
    const Json json = {{"time", google::protobuf::util::TimeUtil::ToString(timestamp_now())},
                       {"level", fmt::to_string(spdlog::level::to_string_view(entry.level))},
                       {"program", fmt::to_string(entry.logger_name)},
                       {"message", fmt::to_string(entry.payload)}};
    out.append(without_controls(json.dump(-1, ' ', false, Json::error_handler_t::replace)) + "\n");
  }

  std::unique_ptr<formatter> clone() const override { return std::make_unique<JsonFormatter>(); }
};

// In place of spdlog's `%v`, as a message may hold a user's text.
class SafeMessage final : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& entry, const std::tm& /*time*/,
              spdlog::memory_buf_t& out) override {
    out.append(as_log_entry({entry.payload.data(), entry.payload.size()}));
  }

  std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<SafeMessage>();
  }
};

void log_as_text(const std::string& pattern) {
  auto formatter = std::make_unique<spdlog::pattern_formatter>();
  formatter->add_flag<SafeMessage>('v').set_pattern(pattern);
  spdlog::set_formatter(std::move(formatter));
}

}  // namespace

void start_log(const std::string& program) {
  spdlog::set_default_logger(spdlog::stderr_color_mt(program));
  log_as_text("[%Y-%m-%d %H:%M:%S.%e] [%n] [%^%l%$] %v");
}

void log_messages_alone() { log_as_text("%v"); }

void log_as_json() {
  is_json = true;
  spdlog::set_formatter(std::make_unique<JsonFormatter>());
}

void log_failure(const std::string& message) {
  if (is_json) return spdlog::critical("{}", message);
  // fmt::print would throw if nobody reads.
  std::fputs(
      fmt::format("{}: {}\n", spdlog::default_logger()->name(), as_log_entry(message)).c_str(),
      stderr);
}

std::vector<std::string> log_flags() {
  return {fmt::format("--log_level={}", spdlog::level::to_string_view(spdlog::get_level())),
          is_json ? "--log_format=json" : "--log_format=text"};
}

}  // namespace hone
