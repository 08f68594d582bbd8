#include "data/prepare/findings.h"

#include "common/base/jobs.h"
#include "common/base/machine.h"
#include "common/base/proto_json.h"
#include "data/prepare/forecast.h"
#include "data/prepare/report.h"
#include "data/prepare/shown_examples.h"

namespace hone::data {
namespace {

// By kind of device, each figure under its title.
Json forecast_memory(const Task& task, std::int64_t device_bytes) {
  constexpr std::int64_t kUsualGpuBytes = std::int64_t{80} << 30;
  const v1::Job& job = task.job();
  Json devices = Json::object();
  for (const std::string kind : {"cpu", "cuda"}) {
    if (job.spec().backend() != "auto" && (job.spec().backend() == "cpu") != (kind == "cpu"))
      continue;
    v1::Device device;
    device.set_id(kind);
    if (kind == "cuda") device.set_compute_capability(kAda);
    device.set_memory_bytes(device_bytes > 0 ? device_bytes
                            : kind == "cpu"  ? usable_memory() / job.spec().num_processes()
                                             : kUsualGpuBytes);
    const auto [layout, peak, least, stage] = forecast(task, task.output_dir(), device);
    devices[kind] = {{"device_bytes", device.memory_bytes()},
                     {"frozen_weights_bytes", peak.frozen_weights},
                     {"trained_weights_bytes", peak.trained_weights},
                     {"gradients_bytes", peak.gradients},
                     {"optimizer_bytes", peak.optimizer},
                     {"activations_bytes", peak.activations},
                     {"workspace_bytes", peak.workspace},
                     {"peak_bytes", peak.total()},
                     {"on_the_host_bytes", peak.on_host},
                     {"smallest_device_bytes", least},
                     {"tokens_per_pass", layout.tokens_per_pass},
                     {"recomputed_blocks", layout.recomputed_blocks},
                     {"obstacle", why_too_large(job.summary(), device).value_or("")}};
    if (job.spec().num_processes() > 1) devices[kind]["zero_stage"] = stage;
  }
  return devices;
}

}  // namespace

Json findings_of(const Task& task, const v1::Check& asked, bool is_whole) {
  Json findings = to_json(task.job().summary());
  findings.update(to_json(read_report(task.output_dir())));
  findings["memory"] =
      is_whole ? forecast_memory(task, asked.device_memory_bytes()) : Json::object();
  findings["notes"] = is_whole ? notes_on(task) : std::vector<std::string>();
  findings["shown"] =
      is_whole && asked.show() > 0 ? shown_examples(task, asked.show()) : Json::array();
  return findings;
}

v1::Summary leave_findings(Task task, const std::function<v1::Summary()>& prepare) {
  v1::Summary summary;
  std::string refusal;
  try {
    summary = prepare();
  } catch (const Error& error) {
    if (error.code() != Code::kInvalidArgument || read_report(task.output_dir()).parts().empty())
      throw;
    refusal = to_error(error).what();
  }
  task.mutable_job()->mutable_summary()->MergeFrom(summary);
  Json findings = findings_of(task, task.job().check(), refusal.empty());
  if (!refusal.empty()) findings["refusal"] = refusal;
  for (const fs::path& entry : list_folder(task.output_dir())) fs::remove_all(entry);
  write_json(fs::path(task.output_dir()) / kFindingsFile, findings);
  return summary;
}

}  // namespace hone::data
