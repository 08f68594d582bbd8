#pragma once

#include "arch/plan/flops.h"
#include "worker/engine/loaded_model.h"

namespace hone::train {

struct Work {
  double flops = 0;
  // What those would take at the card's peak; 0 if that is unknown.
  double seconds_at_peak = 0;
};

// Counts the arithmetic of a job's steps. The model must outlive it.
class WorkMeter {
 public:
  WorkMeter(const LoadedModel& model, const v1::Device& device)
      : model_(model),
        block_speedup_(model.plan().dtype == arch::Dtype::kFp8 ? 2 : 1),
        peak_(model.plan().dtype == arch::Dtype::kFp32
                  ? std::nullopt
                  : arch::peak_flops_of(device.description())) {
    if (peak_) *peak_ *= model.engine().ranks().size();
  }

  // Of unpacked examples.
  Work of(Examples examples) const {
    using enum arch::Role;
    const models::Model& network = model_.network();
    const bool trains_all = !model_.lora() && network.parameters().trains(kDecoder);
    Work work;
    if (const std::int64_t tiles =
            model_.engine().images.pack().count_tiles(examples, network.architecture().vision))
      work.flops =
          tiles * arch::flops_of_tile(network.architecture(), network.parameters().trains(kTower));
    if (peak_) work.seconds_at_peak = work.flops / *peak_;
    for (const data::Example& example : examples) {
      const arch::Flops flops =
          arch::flops_of(network.architecture(), example.decoder_size(),
                         data::count_learnt(example.labels), trains_all, example.source_size());
      work.flops += flops.block_products + flops.head_and_attention;
      if (peak_)
        work.seconds_at_peak +=
            (flops.block_products / block_speedup_ + flops.head_and_attention) / *peak_;
    }
    return work;
  }

 private:
  const LoadedModel& model_;
  double block_speedup_;
  std::optional<double> peak_;
};

}  // namespace hone::train
