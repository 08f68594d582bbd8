#include <spdlog/spdlog.h>

#include "client/cli/commands.h"
#include "client/cli/present.h"
#include "client/report/page.h"
#include "client/report/saved_run.h"

namespace hone::cli {

void write_report(const Options& options, const std::vector<std::string>& names) {
  std::vector<client::Run> runs;
  for (const std::string& name : names) {
    // A folder that happens to have a job's id for its name is written as ./12.
    const bool is_id = name.find_first_not_of("0123456789") == std::string::npos;
    const bool is_path = name.starts_with('/') || name.starts_with('.') || name.starts_with('~');
    if (is_path || (!is_id && fs::is_directory(name))) {
      runs.push_back(
          client::read_saved_run(name.starts_with('~') ? expand_home(name) : fs::path(name)));
      continue;
    }
    const client::Client client = connect(options);
    runs.push_back({client.get(name), client.history(name), client.checkpoints(name)});
  }
  write_file(expand_home(options.report_file), client::render_page(runs));
  spdlog::info("wrote {}", options.report_file);
}

void report(const Options& options) {
  write_report(options, options.jobs);
  if (options.json) print_json({{"path", expand_home(options.report_file)}});
}

}  // namespace hone::cli
