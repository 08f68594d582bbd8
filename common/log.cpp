#include "common/log.h"

#include <google/protobuf/util/time_util.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include "common/jobs.h"
#include "common/json.h"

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
    out.append(json.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n");
  }

  std::unique_ptr<formatter> clone() const override { return std::make_unique<JsonFormatter>(); }
};

}  // namespace

void start_log(const std::string& program) {
  spdlog::set_default_logger(spdlog::stderr_color_mt(program));
}

void log_as_json() {
  is_json = true;
  spdlog::set_formatter(std::make_unique<JsonFormatter>());
}

void log_failure(const std::string& message) {
  if (is_json) return spdlog::critical("{}", message);
  fmt::print(stderr, "{}: {}\n", spdlog::default_logger()->name(), message);
}

std::vector<std::string> log_flags() {
  return {fmt::format("--log_level={}", spdlog::level::to_string_view(spdlog::get_level())),
          is_json ? "--log_format=json" : "--log_format=text"};
}

}  // namespace hone
