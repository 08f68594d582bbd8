#include "arch/modules.h"

#include <map>

namespace hone::arch {
namespace {

void list_block(const Block& block, const ModuleLister& list) {
  for (const Sublayer& sublayer : block.sublayers) {
    if (sublayer.before) list.add(*sublayer.before);
    if (sublayer.after) list.add(*sublayer.after);
    if (sublayer.after_sum) list.add(*sublayer.after_sum);
    std::visit([&](const auto& op) { list_modules(op, list); }, sublayer.op);
    if (sublayer.gain) list.add(*sublayer.gain);
  }
  if (block.output_scale) list.add(*block.output_scale).is_constant = true;
}

void list_score_head(const ScoreHead& head, std::int64_t width, const ModuleLister& list) {
  if (head.dense) list.add(*head.dense).in_score_head = true;
  if (head.norm) list.add(*head.norm).in_score_head = true;
  Module& output =
      list.add(Linear{{{head.output_path, std::ssize(head.labels)}}, width, head.has_bias});
  output.kind = Module::Kind::kHead;
  output.in_score_head = true;
}

class StackLister {
 public:
  StackLister(const Architecture& model, const Stack& stack, std::vector<Module>& modules)
      : model_(model), stack_(stack), modules_(modules) {}

  void run() const {
    std::visit([&](const auto& input) { list_input(input); }, stack_.input);
    if (stack_.relative_bias) own_.add(stack_.relative_bias->table);
    std::size_t index = 0;
    for (const Block& block : stack_.blocks) {
      if (block.downsampling) {
        const ModuleLister list(modules_, stack_.path, stack_.role, units_.blocks[index]);
        list.add(block.downsampling->norm);
        list.add(block.downsampling->convolution);
      }
      list_block(block, {modules_, stack_.block_path(index), stack_.role, units_.blocks[index]});
      ++index;
    }
    if (stack_.final_norm) last_.add(*stack_.final_norm);
    for (const Block& block : stack_.unused_blocks)
      list_block(block, unused_at(stack_.block_path(index++)));
    for (const auto& part : stack_.unused_parts)
      std::visit([&](const auto& one) { unused_at(stack_.path).add(one); }, part);
  }

 private:
  ModuleLister unused_at(const std::string& path) const {
    return {modules_, path, stack_.role, units_.input, /*is_unused=*/true};
  }

  Module& shared_table(const TokenInput& input) const {
    const auto listed = std::ranges::find(modules_, *input.shared_as, &Module::path);
    if (listed != modules_.end()) return *listed;
    return own_.from_root().add(Embedding{*input.shared_as, input.tokens.rows, input.tokens.width});
  }

  void list_input(const TokenInput& input) const {
    if (input.shared_as) {
      shared_table(input).aliases.push_back(join_path(stack_.path, input.tokens.path));
    } else {
      own_.add(input.tokens);
    }
    if (input.positions) own_.add(*input.positions);
    if (input.token_types) own_.add(*input.token_types);
    if (input.norm) own_.add(*input.norm);
    if (!input.layer_inputs) return;
    own_.add(input.layer_inputs->table);
    own_.add(input.layer_inputs->projection);
    own_.add(input.layer_inputs->norm);
  }

  void list_input(const PatchInput& input) const {
    own_.add(input.patches);
    if (input.pixel_norm) own_.add(*input.pixel_norm);
    if (input.patch_norm) own_.add(*input.patch_norm);
    if (input.positions) own_.add(*input.positions);
    if (input.class_token) own_.add(*input.class_token);
    if (input.norm) own_.add(*input.norm);
    if (const auto& standardisation = input.output.standardisation) {
      last_.add(standardisation->bias).is_constant = true;
      last_.add(standardisation->scale).is_constant = true;
    }
  }

  void list_input(const FeatureInput& input) const {
    if (input.before) own_.add(*input.before);
    own_.add(input.first);
    if (input.second) own_.add(*input.second);
    if (input.after) own_.add(*input.after);
    if (input.newline) own_.from_root().add(*input.newline);
  }

  void list_input(const QueryInput& input) const { own_.from_root().add(input.query); }
  void list_input(const DecoderInput& /*input*/) const {}

  const Architecture& model_;
  const Stack& stack_;
  std::vector<Module>& modules_;
  StackUnits units_ = units_of(model_, stack_);
  ModuleLister own_{modules_, stack_.path, stack_.role, units_.input};
  ModuleLister last_{modules_, stack_.path, stack_.role, units_.output};
};

bool has_weights_at_end(const Stack& stack) {
  const auto* tower = std::get_if<PatchInput>(&stack.input);
  return tower && (stack.final_norm || tower->output.standardisation);
}

}  // namespace

std::vector<Module> modules_of(const Architecture& model) {
  std::vector<Module> modules;
  for (const Stack& stack : model.stacks) StackLister(model, stack, modules).run();

  const ModuleLister root(modules, "", Role::kDecoder, 0);
  if (model.gives_scores) {
    list_score_head(*model.score_head, model.decoder().width(), root);
    return modules;
  }
  if (model.head.bias) {
    Module& bias = root.add(*model.head.bias);
    bias.is_constant = bias.is_optional = true;
  }
  Module& head = root.add(Linear{{{model.head.path, model.vocab_size()}}, model.decoder().width()});
  head.kind = Module::Kind::kHead;
  head.is_tied = model.head.is_tied;
  return modules;
}

StackUnits units_of(const Architecture& model, const Stack& stack) {
  std::map<const Stack*, StackUnits> units;
  std::size_t next = 1;
  const Stack* within_decoder = nullptr;
  for (const Stack& one : model.stacks) {
    if (std::holds_alternative<DecoderInput>(one.input)) {
      within_decoder = &one;
      continue;
    }
    StackUnits& own = units[&one];
    own.input = is_text(one.role) ? 0 : next++;
    for (std::size_t index = 0; index < one.blocks.size(); ++index) {
      own.blocks.push_back(next++);
      if (within_decoder &&
          std::ranges::count(std::get<DecoderInput>(within_decoder->input).after, index) > 0)
        units[within_decoder].blocks.push_back(next++);
    }
    own.output = has_weights_at_end(one) ? next++ : own.input;
  }
  return units.at(&stack);
}

std::int64_t parameter_count(const Architecture& model) {
  std::int64_t count = 0;
  for (const Module& module : modules_of(model)) {
    if (module.is_tied || module.is_constant) continue;
    for (const Module::Part& part : module.parts)
      count += part.rows * (std::max<std::int64_t>(module.columns, 1) + (module.has_bias ? 1 : 0));
  }
  return count;
}

}  // namespace hone::arch
