#include <spdlog/spdlog.h>

#include "client/cli/commands.h"
#include "client/cli/present.h"
#include "client/report/page.h"

namespace hone::cli {

void report(const Options& options) {
  const client::Client client = connect(options);
  std::vector<client::Run> runs;
  runs.reserve(options.jobs.size());
  for (const std::string& name : options.jobs) {
    runs.push_back({client.get(name), client.history(name), client.checkpoints(name)});
  }
  write_file(expand_home(options.report_file), client::render_page(runs));
  if (options.json) print_json({{"path", expand_home(options.report_file)}});
  spdlog::info("wrote {}", options.report_file);
}

}  // namespace hone::cli
