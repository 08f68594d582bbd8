#include "arch/plan/resident.h"

#include <algorithm>

#include "common/spec/resolve.h"

namespace hone::arch {
namespace {

using Role = ModuleShape::Role;
using State = spec::OptimizerKind::State;

constexpr double kFloat = 4;

// A block of 64 values has half a byte for each, and its scale.
double bytes_in_4_bits(bool nested) { return 0.5 + (nested ? 1 + kFloat / 256 : kFloat) / 64; }

double state_bytes(const spec::OptimizerChoice& optimizer, double rows, double columns,
                   bool may_be_8_bits) {
  const double values = rows * std::max(columns, 1.0);
  switch (optimizer.kind().state) {
    case State::kFactors:
      return kFloat * (rows + columns);
    case State::kMomentum:
      return optimizer.get<double>("momentum") > 0 ? kFloat * values : 0;
    case State::kTwoBytes:
      if (may_be_8_bits && values >= spec::kLeastFor8Bits) return 2 * (1 + kFloat / 256) * values;
      [[fallthrough]];
    default:
      return 2 * kFloat * values;
  }
}

struct Counter {
  // What ranks gather and sum as one: a block, or what a component has outside its blocks.
  struct Unit {
    double frozen_bytes = 0;
    double trained_values = 0;
  };

  const ModelConfig& config;
  const v1::JobSpec& spec;
  const std::optional<LoraConfig>& lora;
  const KernelPlan& plan;
  spec::OptimizerChoice optimizer{spec};
  double element = plan.element_size();
  std::map<std::pair<Component, std::size_t>, Unit> units;
  Resident whole;

  void add(const ModuleShape& module) {
    Unit& unit = units[{module.component, module.block}];
    const bool is_linear = module.role == Role::kLinear;
    const bool in_block = is_linear && module.component == Component::kLanguage;
    const double trained_before = unit.trained_values;
    const bool is_adapted =
        lora && (is_linear || module.role == Role::kHead) && lora->adapts(module.path, in_block);
    if (is_adapted) {
      add_trained({module.path + ".lora_A", Role::kLinear, lora->rank, module.columns}, unit);
      add_trained({module.path + ".lora_B", Role::kLinear, module.rows, lora->rank}, unit);
    }
    if (module.is_idle || (module.role == Role::kHead && config.tied_embeddings)) return;

    const double values =
        static_cast<double>(module.rows) * std::max<std::int64_t>(module.columns, 1);
    const bool is_trained =
        lora ? lora->saves(module.path) : is_trained_whole(spec, module.component);
    const bool in_4_bits = is_linear && !is_trained && config.quantises(module.path) &&
                           (config.stored_in_4_bits || (spec.load_in_4bit() && in_block));
    if (is_trained) {
      add_trained(module, unit);
      if (module.has_bias) add_trained({module.path, Role::kNorm, module.rows}, unit);
    } else {
      const bool nested =
          config.stored_in_4_bits ? config.stored_in_4_bits->nested : spec.use_bnb_nested_quant();
      const double size = in_4_bits ? bytes_in_4_bits(nested) : element;
      const double margin = is_adapted && in_block ? plan.margin : 0;
      unit.frozen_bytes += size * (values + margin * (module.rows + module.columns)) +
                           (module.has_bias ? element * module.rows : 0);
    }
    // FP8 keeps two more forms, of a byte each.
    if (in_block && plan.dtype == Dtype::kFp8)
      (is_trained ? whole.trained_weights : unit.frozen_bytes) += 2 * values;
    whole.trains_tower |=
        module.component == Component::kTower && unit.trained_values > trained_before;
    if (!is_linear) return;
    // A gate and its neighbour are one matrix.
    const double copy =
        (in_4_bits ? element : 0) + (plan.widens_products() && element < kFloat ? kFloat : 0);
    const double pieces =
        in_4_bits && !plan.has(Kernel::kNf4) ? 6 * std::min(values, 2.0 * plan.piece_values()) : 0;
    whole.matrix_copy =
        std::max(whole.matrix_copy,
                 pieces + copy * values * (module.input == ModuleShape::Input::kAsTheLast ? 2 : 1));
  }

  void add_trained(const ModuleShape& tensor, Unit& unit) {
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
    if ((tensor.role == Role::kLinear || tensor.role == Role::kHead) &&
        optimizer.projects(tensor.path)) {
      const double shorter = std::min(rows, columns);
      const double rank = std::min<double>(optimizer.get<int>("rank"), shorter);
      const auto sides = optimizer.projected_sides(tensor.rows, tensor.columns);
      if (sides.rows) whole.optimizer += kFloat * rank * std::exchange(rows, rank);
      if (sides.columns) whole.optimizer += kFloat * rank * std::exchange(columns, rank);
      // The singular value decomposition's.
      temporaries = 2 * values + 5 * shorter * shorter;
    }
    whole.optimizer += state_bytes(optimizer, rows, columns,
                                   tensor.role != Role::kEmbedding || optimizer.projects());
    whole.update_workspace = std::max(whole.update_workspace, kFloat * temporaries);
  }

  // The root unit is whole throughout a pass, and two others are at a time.
  double exchanged(int stage) const {
    double in_root = 0;
    double in_other = 0;
    double largest_gradient = 0;
    for (const auto& [key, unit] : units) {
      const double gradient = kFloat * unit.trained_values;
      const double bytes = (stage >= 2 ? gradient : 0) +
                           (stage == 3 ? unit.frozen_bytes + element * unit.trained_values : 0);
      double& most = key == std::pair(Component::kLanguage, std::size_t{0}) ? in_root : in_other;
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
    const double masters = kFloat * values * share_from(1);
    own.trained_weights += element * values * share_from(3);
    own.gradients = kFloat * values * share_from(2);
    own.optimizer *= share_from(1);
    own.exchanged = exchanged(stage);
    if (spec.offload_optimizer()) {
      own.on_host = 2 * masters + std::exchange(own.optimizer, 0);
      own.update_workspace = 0;
    } else if (element < kFloat) {
      own.trained_weights += masters;
    }
    return own;
  }
};

}  // namespace

Resident count_resident(const ModelConfig& config, const v1::JobSpec& spec,
                        const std::optional<LoraConfig>& lora, const KernelPlan& plan,
                        int zero_stage) {
  Counter counter{config, spec, lora, plan};
  for (const ModuleShape& module : modules_of(config)) counter.add(module);
  return counter.of_one_rank(zero_stage);
}

}  // namespace hone::arch
