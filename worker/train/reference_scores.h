// Scores a job's rows with its reference, where that must be done before the model changes.
#pragma once

#include "worker/engine/layout_chooser.h"
#include "worker/objectives/objective.h"

namespace hone::train {

// Whether the job needs a reference that it cannot have by turning its adapter off, or asks to have
// its scores kept.
bool keeps_reference(const v1::JobSpec& spec, const LoadedModel& model);

// For all steps that are still to come, and for the held-out rows. It takes over what a checkpoint
// has, and leaves it all in the scratch folder for later ones. All ranks call it together, before
// a checkpoint is restored.
void foresee_job(const Task& task, const Objective& objective, Reference& reference,
                 const LayoutChooser& layouts, Reporter& reporter);

}  // namespace hone::train
