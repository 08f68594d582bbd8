#include "arch/plan/resident.h"

#include <algorithm>

#include "common/spec/resolve.h"

namespace hone::arch {
namespace {

using Kind = Module::Kind;
using State = spec::OptimizerKind::State;

// For each value. In 4 bits, a block of 32 or 64 has a scale; in 8 bits, a row has.
double packed_bytes(Storage storage, bool nested, double columns) {
  if (storage == Storage::kInt8) return 1 + kFloatBytes / columns;
  if (storage == Storage::kMxfp4) return 0.5 + 1.0 / 32;
  return 0.5 + (nested ? 1 + kFloatBytes / 256 : kFloatBytes) / 64;
}

double state_bytes(const spec::OptimizerChoice& optimizer, double rows, double columns,
                   bool may_be_8_bits) {
  const double values = rows * std::max(columns, 1.0);
  switch (optimizer.kind().state) {
    case State::kFactors:
      return kFloatBytes * (rows + columns);
    case State::kMomentum:
      return optimizer.get<double>("momentum") > 0 ? kFloatBytes * values : 0;
    case State::kTwoBytes:
      if (may_be_8_bits && values >= spec::kLeastFor8Bits)
        return 2 * (1 + kFloatBytes / 256) * values;
      [[fallthrough]];
    default:
      return 2 * kFloatBytes * values;
  }
}

struct Counter {
  // Of the modules with one Module::unit.
  struct Unit {
    double frozen_bytes = 0;
    double trained_values = 0;
  };

  const Architecture& model;
  const v1::JobSpec& spec;
  const std::optional<LoraConfig>& lora;
  const KernelPlan& plan;
  spec::OptimizerChoice optimizer{spec};
  double element = plan.element_size();
  std::map<std::size_t, Unit> units;
  Resident whole;

  // One tensor, as an optimizer sees it.
  struct TrainedTensor {
    std::string path;
    Kind kind;
    std::int64_t rows;
    std::int64_t columns = 0;
  };

  void add(const Module& module, const Module::Part& part) {
    Unit& unit = units[module.unit];
    const bool is_adapted = lora && lora->adapts(module, part);
    if (is_adapted) {
      const LoraTerm term = lora->term_for(module, part);
      add_trained({term.path + ".lora_A", Kind::kLinear, term.down_shape[0], term.down_shape[1]},
                  unit);
      add_trained({term.path + ".lora_B", Kind::kLinear, term.up_shape[0], term.up_shape[1]}, unit);
      if (lora->is_dora) add_trained({term.path, Kind::kNorm, part.rows}, unit);
    }
    if (const auto* tokens = lora ? lora->tokens_of(module) : nullptr)
      add_trained({part.path, Kind::kBareTensor, std::ssize(*tokens), module.columns}, unit);
    if (module.is_unused || module.is_tied || module.is_constant) return;

    const double values =
        static_cast<double>(part.rows) * std::max<std::int64_t>(module.columns, 1);
    const bool is_linear = module.kind == Kind::kLinear;
    const bool in_block = is_linear && module.in_text_block();
    const bool trained = is_trained(module, spec, lora);
    const Storage storage = storage_of(model, module, part, spec, lora);
    if (trained) {
      add_trained({part.path, module.kind, part.rows, module.columns}, unit);
      if (module.has_bias) add_trained({part.path, Kind::kNorm, part.rows}, unit);
    } else {
      const bool nested =
          model.stored_in_4_bits ? model.stored_in_4_bits->nested : spec.use_bnb_nested_quant();
      const double size =
          storage == Storage::kDense ? element : packed_bytes(storage, nested, module.columns);
      const double margin = is_adapted && in_block ? plan.margin : 0;
      unit.frozen_bytes += size * (values + margin * (part.rows + module.columns)) +
                           (module.has_bias ? element * part.rows : 0);
    }
    // FP8 keeps two more forms, of a byte each.
    if (in_block && plan.dtype == Dtype::kFp8)
      (trained ? whole.trained_weights : unit.frozen_bytes) += 2 * values;
    // A gate and its neighbour are copied as one matrix.
    if (is_linear)
      add_copy(values, &part == &module.parts.front() ? 1 : 2, storage != Storage::kDense);
    if (module.kind == Kind::kExperts) {
      const bool all_at_once = !plan.is_cpu && plan.has(Kernel::kGroupedProducts);
      add_copy(all_at_once ? values : values / module.experts, 1, storage != Storage::kDense);
    }
  }

  void add_copy(double values, int parts, bool in_4_bits) {
    const double copy = (in_4_bits ? element : 0) +
                        (plan.widens_products() && element < kFloatBytes ? kFloatBytes : 0);
    const bool has_kernel = plan.has(Kernel::kNf4) || plan.has(Kernel::kMxfp4);
    const double pieces =
        in_4_bits && !has_kernel ? 6 * std::min(values, 2.0 * plan.piece_values()) : 0;
    whole.matrix_copy = std::max(whole.matrix_copy, pieces + copy * values * parts);
  }

  void add_trained(const TrainedTensor& tensor, Unit& unit) {
    double rows = tensor.rows;
    double columns = tensor.columns;
    const double values = rows * std::max(columns, 1.0);
    unit.trained_values += values;
    if (!spec::trains(spec)) return;

    double temporaries =
        optimizer.kind().id == "adamw" || optimizer.kind().state == State::kTwoBytes ? 0 : values;
    // The twins for a GPU make a few temporaries, a piece at a time.
    if (temporaries == 0 && !plan.is_cpu && !plan.has(Kernel::kAdamW))
      temporaries = 8 * std::min<double>(values, plan.piece_values());
    if ((tensor.kind == Kind::kLinear || tensor.kind == Kind::kHead) &&
        optimizer.projects(tensor.path)) {
      const double shorter = std::min(rows, columns);
      const double rank = std::min<double>(optimizer.get<int>("rank"), shorter);
      const auto sides = optimizer.projected_sides(tensor.rows, tensor.columns);
      if (sides.rows) whole.optimizer += kFloatBytes * rank * std::exchange(rows, rank);
      if (sides.columns) whole.optimizer += kFloatBytes * rank * std::exchange(columns, rank);
      // The singular value decomposition's.
      temporaries = 2 * values + 5 * shorter * shorter;
    }
    whole.optimizer += state_bytes(optimizer, rows, columns,
                                   tensor.kind != Kind::kEmbedding || optimizer.projects());
    whole.update_workspace = std::max(whole.update_workspace, kFloatBytes * temporaries);
  }

  // The root unit is whole throughout a pass, and two others are at a time.
  double exchanged(int stage) const {
    double in_root = 0;
    double in_other = 0;
    double largest_gradient = 0;
    for (const auto& [key, unit] : units) {
      const double gradient = kFloatBytes * unit.trained_values;
      const double bytes = (stage >= 2 ? gradient : 0) +
                           (stage == 3 ? unit.frozen_bytes + element * unit.trained_values : 0);
      double& most = key == 0 ? in_root : in_other;
      most = std::max(most, bytes);
      largest_gradient = std::max(largest_gradient, gradient);
    }
    // Gloo sums a copy.
    return in_root + 2 * in_other + (stage > 0 && plan.is_cpu ? largest_gradient : 0);
  }

  Resident of_one_rank(int stage) const {
    const auto share_from = [&](int lowest) {
      return stage >= lowest ? 1.0 / spec.num_processes() : 1;
    };
    Resident own = whole;
    double values = 0;
    for (const auto& [key, unit] : units) {
      own.frozen_weights += unit.frozen_bytes * share_from(3);
      values += unit.trained_values;
    }
    const double masters = kFloatBytes * values * share_from(1);
    own.trained_weights += element * values * share_from(3);
    own.gradients = kFloatBytes * values * share_from(2);
    own.optimizer *= share_from(1);
    own.exchanged = exchanged(stage);
    if (spec.offload_optimizer()) {
      own.on_host = 2 * masters + std::exchange(own.optimizer, 0);
      own.update_workspace = 0;
    } else if (element < kFloatBytes) {
      own.trained_weights += masters;
    }
    return own;
  }
};

}  // namespace

Resident count_resident(const Architecture& model, const v1::JobSpec& spec,
                        const std::optional<LoraConfig>& lora, const KernelPlan& plan,
                        int zero_stage) {
  Counter counter{model, spec, lora, plan};
  for (const Module& module : modules_of(model)) {
    for (const Module::Part& part : module.parts) counter.add(module, part);
  }
  return counter.of_one_rank(zero_stage);
}

}  // namespace hone::arch
