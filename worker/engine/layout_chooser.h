// What decides a job's rounding: its device, its dtype, its kernels, its layout and, on a CPU, its
// threads.
#pragma once

#include "arch/plan/planner.h"
#include "common/formats/checkpoint_folder.h"
#include "data/examples/token_file.h"
#include "worker/engine/loaded_model.h"

namespace hone::train {

using NumericSettings = ResumeState::NumericSettings;

// Chooses how a job's steps are cut into passes, so that they fit the device's memory. Its
// arguments must outlive it.
class LayoutChooser {
 public:
  using Attempt = std::function<at::Tensor(const arch::Layout&)>;

  // Plans the layout, and sets the number of threads. A job that resumes takes over its
  // checkpoint's, so that it ends with the same bytes; the log says so if it cannot.
  LayoutChooser(const Task& task, const LoadedModel& model, const Device& device,
                Reporter& reporter);

  const NumericSettings& settings() const { return settings_; }
  arch::Layout layout() const;
  // It follows from the settings, so a resume has the same.
  arch::GenerationLimits generation_limits() const {
    return planner_.plan_generation(layout(), settings_.device_memory_bytes(),
                                    settings_.memory_retries());
  }
  std::string describe_layout() const { return describe(layout()); }

  // These run `attempt` on the examples, which are unpacked. If it runs out of memory, they clear
  // the gradients and run it again in smaller pieces. Later steps keep a step's layout, but not an
  // evaluation's. Among several ranks they throw NeedsSmallerLayout instead, and the next attempt
  // has smaller pieces.
  at::Tensor run_step(std::int64_t step, data::Examples examples, const Attempt& attempt);
  at::Tensor run_evaluation(std::int64_t step, data::Examples examples,
                            const Attempt& attempt) const;

 private:
  void take_over(const NumericSettings& saved);
  at::Tensor retry_smaller(arch::Layout& layout, const std::string& what, std::int64_t step,
                           data::Examples examples, const Attempt& attempt) const;
  // Goes by the job's longest example, and not by any one step, so that every rank finds the same.
  std::optional<arch::Layout> shrink_for_any_step(const arch::Layout& layout) const;
  std::string describe(const arch::Layout& layout) const;

  const Task& task_;
  const models::Model& network_;
  Reporter& reporter_;
  parallel::Sharding& sharding_;
  arch::Planner planner_;
  NumericSettings settings_;
};

}  // namespace hone::train
