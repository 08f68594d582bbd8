// The child's side of the conversation with hone-worker.
#pragma once

#include <functional>
#include <optional>

#include "common/base/error.h"
#include "common/base/files.h"
#include "common/base/jobs.h"
#include "hone/internal/task.pb.h"

namespace hone {

using internal::Task;

// All that a preparation or a trainer can say or be told. It knows no transport, and is safe to
// share between threads.
class Reporter {
 public:
  virtual ~Reporter() = default;
  virtual void event(const v1::Event& event) = 0;
  virtual void step_finished(std::int64_t step) = 0;
  // Hands the folder over, and returns once it is safe on the server.
  virtual void checkpoint(const fs::path& folder, const v1::Checkpoint& checkpoint) = 0;
  // Whether the job is to save and leave its device. It then throws Yielded.
  virtual bool must_yield() const = 0;

  // Waits for what the job's scorer makes of them. Nothing if there is none, or the job is to
  // leave.
  virtual std::optional<v1::Scores> request_scores(const v1::Rollouts& /*rollouts*/) { return {}; }

  // For a CHAT job: what has come since the last call. It waits a moment for some, if it may.
  virtual internal::ChatOrders take_chats(bool /*may_wait*/) { return {}; }
  virtual void answer_chats(const internal::ChatPieces& /*pieces*/) {}
  // Gives the task back with its models found.
  virtual void located(const Task& /*task*/) {}

  // The rest are for a job of several ranks. The first says where the others find it.
  virtual void meet_at(const std::string& /*place*/) {}
  // A later rank hands its part of a checkpoint or of the result over, and gets those files' hashes
  // once they are on the server. The first adopts them into what it hands over next.
  virtual Files share(const fs::path& /*folder*/) { return {}; }
  virtual void adopt(const Files& /*files*/) {}

  template <class... Args>
  void info(fmt::format_string<Args...> format, Args&&... args) {
    info_at(0, format, std::forward<Args>(args)...);
  }
  template <class... Args>
  void warn(fmt::format_string<Args...> format, Args&&... args) {
    warn_at(0, format, std::forward<Args>(args)...);
  }

  // For what is said of one step, and so goes with it if it is lost.
  template <class... Args>
  void info_at(std::int64_t step, fmt::format_string<Args...> format, Args&&... args) {
    event(message_event(v1::Event::Message::INFO, fmt::format(format, std::forward<Args>(args)...),
                        step));
  }
  template <class... Args>
  void warn_at(std::int64_t step, fmt::format_string<Args...> format, Args&&... args) {
    event(message_event(v1::Event::Message::WARNING,
                        fmt::format(format, std::forward<Args>(args)...), step));
  }
};

struct Yielded : std::exception {};
// As that, after a request for scores that got none.
struct LacksScorer : std::exception {};
// One of several ranks ran out of memory, and another attempt may fit.
struct NeedsSmallerLayout : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The local path that stands for a key of the spec, if the job has one.
std::optional<fs::path> find_input(const Task& task, const std::string& key);

// What the preparation has written, or is writing.
fs::path prepared_folder(const Task& task);
// Where the preparation describes a model that it puts together from several.
fs::path made_description(const Task& task);
// The folder with the model's config.json: that one, if there is one.
fs::path model_description(const Task& task);

// Receives tasks from the worker, runs `work` on each and reports how it ended, until one is not
// done. This is the job boundary: no exception passes it.
void serve_tasks(const std::function<v1::Summary(const Task&, Reporter&)>& work);

}  // namespace hone
