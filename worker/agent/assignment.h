#pragma once

#include "worker/agent/context.h"
#include "worker/agent/idle_trainer.h"

namespace hone::agent {

// Where one job at a time is run.
struct Slot {
  Slot(const ProvenDevice& proven, double idle_seconds)
      : device(proven.offered),
        verdict(proven.verdict),
        idle_trainer(proven.trainer, idle_seconds) {}

  v1::Device device;
  Verdict verdict;
  IdleTrainer idle_trainer;
};

// Does the work of one lease in a child process, and tells the server how it ended: an attempt in
// `slot`, or without one a preparation. On `stop` the job saves, and is handed back. Nothing that
// the job does throws here. Returns false if it crashed before its first step, which may be this
// machine's fault.
bool carry_out(const Context& context, const v1::ClaimJobResponse& claim, Slot* slot,
               const std::stop_token& stop);

}  // namespace hone::agent
