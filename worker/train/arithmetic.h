// What decides a job's rounding: its device, its dtype, its kernels, its layout and, on a CPU, its
// threads.
#pragma once

#include "common/checkpoint_folder.h"
#include "data/token_file.h"
#include "shapes/planner.h"
#include "worker/train/job_model.h"

namespace hone::train {

using Arithmetic = ResumeState::Arithmetic;

// Keeps a job within its device's memory. Its arguments must outlive it.
class Fitter {
 public:
  using Attempt = std::function<at::Tensor(const shapes::Layout&)>;

  // Plans the layout, and sets the number of threads. A job that resumes takes over its
  // checkpoint's, so that it ends with the same bytes; the log says so if it cannot.
  Fitter(const Task& task, const JobModel& model, const Compute& compute, Reporter& reporter);

  const Arithmetic& arithmetic() const { return arithmetic_; }
  shapes::Layout layout() const;
  std::string describe_layout() const { return describe(layout()); }

  // These run `attempt` on the examples. If it runs out of memory, they clear the gradients and run
  // it again in smaller pieces. Later steps keep a step's layout, but not an evaluation's. Among
  // several ranks they throw NeedsSmallerLayout instead, and the next attempt has smaller pieces.
  at::Tensor fit_step(std::int64_t step, data::Examples examples, const Attempt& attempt);
  at::Tensor fit_evaluation(std::int64_t step, data::Examples examples,
                            const Attempt& attempt) const;

 private:
  void take_over(const Arithmetic& saved);
  at::Tensor fit(shapes::Layout& layout, const std::string& what, std::int64_t step,
                 data::Examples examples, const Attempt& attempt) const;
  // Goes by the job's longest example, and not by any one step, so that every rank finds the same.
  std::optional<shapes::Layout> shrink_for_any_step(const shapes::Layout& layout) const;
  std::string describe(const shapes::Layout& layout) const;

  const Task& task_;
  const models::Model& network_;
  Reporter& reporter_;
  parallel::Sharding& sharding_;
  shapes::Planner planner_;
  Arithmetic arithmetic_;
};

}  // namespace hone::train
