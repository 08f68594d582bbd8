#include "worker/train/report/work_meter.h"

namespace hone::train {

Work WorkMeter::of(Examples examples, const arch::Layout& layout) const {
  using enum arch::Role;
  const models::Parameters& parameters = model_.network().parameters();
  const arch::Architecture& described = model_.network().architecture();
  const bool trains_all = !model_.lora() && parameters.trains(kDecoder);
  Work work;
  const auto add = [&](const arch::Flops& flops, double times) {
    work.flops += times * (flops.block_products + flops.head_and_attention);
    if (peak_)
      work.seconds_at_peak +=
          times * (flops.block_products / block_speedup_ + flops.head_and_attention) / *peak_;
  };
  const data::StepSplit split(examples, model_.engine().ranks().size(), layout);
  for (const Examples pass : split.passes()) {
    for (const auto& [sequence, number, shared] : data::branches_of(pass, split.layout().sharing)) {
      for (const data::ImageSpan& image :
           model_.engine().images.all().spans_in(sequence.ids.subspan(shared)))
        add({0, arch::flops_of_image(described, image.layout, parameters.trains(kTower))}, 1);
      add(arch::flops_of(described, sequence.decoder_size(), data::count_learnt(sequence.labels),
                         trains_all, sequence.source_size()),
          1);
      if (shared == 0) continue;
      add(arch::flops_of(described, shared, data::count_learnt(sequence.labels.first(shared)),
                         trains_all),
          -1);
      work.shared_tokens += shared;
    }
  }
  return work;
}

}  // namespace hone::train
