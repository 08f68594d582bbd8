#include "worker/train/reference_scores.h"

#include "arch/trained.h"
#include "common/base/stopwatch.h"
#include "common/spec/resolve.h"
#include "data/examples/sampler.h"
#include "data/prepare/report.h"
#include "worker/train/checkpoint/checkpoint.h"

namespace hone::train {

bool keeps_reference(const v1::JobSpec& spec, const LoadedModel& model) {
  const spec::Method method = spec::method_of(spec);
  return (method == spec::Method::kDpo || method == spec::Method::kKto) &&
         (spec.precompute_ref_log_probs() || !arch::keeps_base_intact(spec, model.lora()));
}

void foresee_job(const Task& task, const Objective& objective, Reference& reference,
                 const LayoutChooser& layouts, Reporter& reporter) {
  const Stopwatch watch;
  const auto checkpoint = find_input(task, spec::kResumeKey);
  if (checkpoint && fs::exists(*checkpoint / kReferenceFile))
    reference.load(*checkpoint / kReferenceFile);
  const std::int64_t steps_done = checkpoint ? read_resume_state(*checkpoint).step() : 0;
  const auto foresee = [&](Examples packed) {
    const std::vector<data::Example> examples = data::unpack(packed);
    layouts.run_evaluation(steps_done, examples, [&](const arch::Layout& layout) {
      objective.foresee(examples, layout);
      return Tensor();
    });
    // Nothing has been learnt since the job, or its checkpoint, began.
    if (reference.engine().ranks().host.any(reporter.must_yield())) throw Yielded();
  };

  reporter.info("scoring the rows with the reference, which is the model as the job found it");
  for (const spec::DataPart& part : spec::data_parts(task.job().spec())) {
    const data::TokenFile file(data::tokens_path(task.prepared_dir(), part.key));
    if (part.key != spec::kTrainKey) {
      foresee(file.examples());
      continue;
    }
    data::Sampler sampler(file.examples(), task.job());
    for (std::int64_t step = steps_done + 1; step <= task.job().summary().total_steps(); ++step)
      foresee(sampler.examples_of(step));
  }
  reference.save(fs::path(task.scratch_dir()) / kReferenceFile);
  reporter.info("the reference's scores took {:.1f} s, and are kept", watch.seconds());
}

}  // namespace hone::train
