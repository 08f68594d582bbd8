#pragma once

#include <map>
#include <string>

#include "hone/v1/job.pb.h"

namespace hone::client {

// What a logged step or an evaluation has measured, under Trainer's names. Other events have none.
struct Figures {
  std::int64_t step = 0;
  std::map<std::string, double> values;
};

inline Figures figures_of(const v1::Event& event) {
  if (!event.has_metrics())
    return {event.evaluation().step(),
            {event.evaluation().metrics().begin(), event.evaluation().metrics().end()}};
  const v1::Event::Metrics& logged = event.metrics();
  Figures figures{logged.step(),
                  {{"loss", logged.loss()},
                   {"grad_norm", logged.grad_norm()},
                   {"learning_rate", logged.learning_rate()},
                   {"epoch", logged.epoch()},
                   {"tokens_per_second", logged.tokens_per_second()}}};
  if (logged.has_aux_loss()) figures.values["aux_loss"] = logged.aux_loss();
  figures.values.insert(logged.metrics().begin(), logged.metrics().end());
  return figures;
}

}  // namespace hone::client
