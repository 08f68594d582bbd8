#include "data/staging/preparation.h"

#include <sys/resource.h>

#include "common/base/limits.h"
#include "common/base/text.h"
#include "common/formats/checkpoint_folder.h"
#include "common/formats/model_folder.h"
#include "common/hub/data_files.h"
#include "common/spec/data_parts.h"
#include "common/spec/resolve.h"
#include "data/prepare/findings.h"
#include "data/prepare/prepare.h"

namespace hone::data {
namespace {

v1::Summary locate_and_prepare(Task task, Weights weights, Reporter& reporter) try {
  const bool prepares = task.job().state() == v1::Job::PREPARING;
  const hub::Settings hub = hub_settings(task, reporter);
  std::vector<std::optional<File>> datasets;
  std::optional<hub::DataFiles> files;
  if (prepares) {
    for (const spec::Source& source : spec::data_sources(task.job().spec())) {
      if (!source.is_files && is_repository_id(source.path))
        datasets.push_back(hold_repository(
            task, hub::Repository::root_in(hub.cache, hub::Kind::kDataset, source.path)));
    }
    files.emplace(task, hub);
  }
  const bool only_checks = task.job().kind() == v1::Job::CHECK;
  const auto held = locate_models(task, only_checks ? Weights::kLeaveOnTheHub : weights, reporter);
  // A worker's preparation has only the checkpoint's state, and the server vouches for its own.
  if (const auto checkpoint = find_input(task, spec::kResumeKey);
      checkpoint && !task.resumes_itself() && (!prepares || weights == Weights::kLeaveOnTheHub))
    verify_checkpoint(*checkpoint);
  reporter.located(task);
  if (!prepares) return {};
  const auto run = [&] {
    return prepare(task, reporter, [&](const Task::DataFile& file) { files->fetch(file); });
  };
  return only_checks ? leave_findings(task, run) : run();
} catch (const std::bad_alloc&) {
  refuse("the preparation needs more than its {} of memory",
         format_bytes(limits::kPreparationBytes));
}

}  // namespace

void serve_preparations(Weights weights) {
  // The sanitizers' shadow memory alone is past any such limit.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
  const rlimit memory{limits::kPreparationBytes, limits::kPreparationBytes};
  ::setrlimit(RLIMIT_DATA, &memory);
#endif
  const rlimit no_dump{0, 0};
  ::setrlimit(RLIMIT_CORE, &no_dump);
  serve_tasks([&](const Task& task, Reporter& reporter) {
    return locate_and_prepare(task, weights, reporter);
  });
}

void fail_for_preparation(const std::string& end) {
  if (end.ends_with("SIGXCPU"))
    refuse("the chat template takes more than {} s; does a loop not end?",
           limits::kTemplateSeconds);
  // That is how Rust meets an allocation that fails.
  if (end.ends_with("SIGABRT")) {
    refuse(
        "the preparation {}, as it is past its {} of memory; is a row or the chat template at "
        "fault?",
        end, format_bytes(limits::kPreparationBytes));
  }
  if (end.ends_with("SIGSEGV"))
    refuse("the preparation {}; is the chat template, or a value that it builds, nested too deep?",
           end);
  fail(Code::kInternal, "the preparation {}", end);
}

}  // namespace hone::data
