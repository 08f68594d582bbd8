#include "arch/architecture.h"

#include <absl/strings/str_replace.h>

namespace hone::arch {
namespace {

using Rename = FileRules::Rename;

std::string renamed(std::string name, const std::vector<Rename>& renames,
                    std::string Rename::* from, std::string Rename::* to) {
  for (const Rename& rename : renames) {
    if (rename.is_outdated && from == &Rename::path) continue;
    const std::size_t place = name.find(rename.*from);
    if (place == 0 || (place != std::string::npos && (rename.*from).starts_with('.')))
      return name.replace(place, (rename.*from).size(), rename.*to);
  }
  return name;
}

bool starts_with_any(const std::string& path, const std::vector<std::string>& starts) {
  return std::ranges::any_of(starts,
                             [&](const std::string& start) { return path.starts_with(start); });
}

}  // namespace

std::string Stack::block_path(std::size_t index) const {
  const bool is_named = index < blocks.size() && !blocks[index].path.empty();
  return join_path(join_path(path, blocks_path),
                   is_named ? blocks[index].path : std::to_string(index));
}

std::int64_t Stack::width_after(std::int64_t depth) const {
  std::int64_t width = patch_input().width();
  for (const Block& block : blocks | std::views::take(depth)) {
    if (block.downsampling) width = block.downsampling->convolution.outputs();
  }
  return width;
}

std::int64_t Stack::feature_width() const {
  std::int64_t width = 0;
  for (const std::int64_t depth : patch_input().output.layers) width += width_after(depth);
  return width;
}

std::string Stack::table_path() const {
  return text_input().shared_as.value_or(join_path(path, text_input().tokens.path));
}

std::string FileRules::path_of(const std::string& name_in_files) const {
  return renamed(name_in_files, renames, &Rename::in_files, &Rename::path);
}

std::string FileRules::name_in_files(const std::string& path) const {
  return renamed(path, renames, &Rename::path, &Rename::in_files);
}

bool FileRules::carries(const std::string& path) const { return starts_with_any(path, carried); }

bool FileRules::is_elsewhere(const std::string& path) const {
  return starts_with_any(path, elsewhere);
}

std::string GgufRules::refusal(std::string_view condition) const {
  return fmt::format("llama.cpp runs {} only {}; export this model as merged", architecture,
                     condition);
}

void GgufRules::require(bool holds, std::string_view condition) {
  if (!holds) obstacle = refusal(condition);
}

const Stack* Architecture::find(Role role) const {
  const auto found = std::ranges::find(stacks, role, &Stack::role);
  return found == stacks.end() ? nullptr : &*found;
}

std::int64_t Architecture::text_block_count() const {
  std::int64_t count = 0;
  for (const Stack& stack : stacks) count += is_text(stack.role) ? std::ssize(stack.blocks) : 0;
  return count;
}

bool Architecture::limits_positions() const {
  return decoder().text_input().positions || decoder().text_input().has_sinusoids;
}

bool Architecture::is_causal() const {
  bool is_causal = true;
  for_each_op<Attention>(decoder(), [&](const Attention& layer) { is_causal &= layer.causal; });
  return is_causal;
}

bool Architecture::switches_rope_at(std::int64_t length) const {
  bool switches = false;
  for_each_op<Attention>(decoder(), [&](const Attention& layer) {
    switches |= layer.rope && layer.rope->is_long(length) != layer.rope->is_long(length - 1);
  });
  return switches;
}

bool Architecture::quantises(const std::string& module) const {
  return std::ranges::none_of(unquantised, [&](const std::string& part) {
    return module.ends_with("." + part) || (module + ".").starts_with(part + ".");
  });
}

void Architecture::carry_towers() {
  if (!has_optional_towers) return;
  for (const Stack& stack : stacks) {
    if (!is_text(stack.role)) files.carried.push_back(stack.path + ".");
  }
  std::erase_if(stacks, [](const Stack& stack) { return !is_text(stack.role); });
  vision.reset();
  has_optional_towers = false;
  carries_towers = true;
}

void Architecture::take(const NewTokens& tokens) {
  new_tokens = tokens;
  if (tokens.end_of_fresh <= vocab_size()) return;
  if (decoder().text_input().layer_inputs)
    refuse(
        "{} has further embeddings for each block, which cannot grow; use a token that its "
        "tokenizer has spare",
        model_type);
  for (Stack& stack : stacks) {
    if (is_text(stack.role)) stack.text_input().tokens.rows = tokens.end_of_fresh;
  }
  if (head.bias) head.bias->shape.back() = tokens.end_of_fresh;
}

bool Architecture::is_vocabulary(const Module& module) const {
  return module.path() == decoder().table_path() ||
         (module.kind == Module::Kind::kHead && !gives_scores);
}

std::optional<std::string> Architecture::vocabulary_tensor(
    const std::string& name_in_adapter) const {
  std::string name = absl::StrReplaceAll(
      name_in_adapter,
      {{"base_model.model.", ""}, {".token_adapter.base_layer.", "."}, {".base_layer.", "."}});
  for (const std::string& module : {decoder().text_input().tokens.path, head.path}) {
    if (gives_scores && module == head.path) continue;
    if (("." + name).ends_with(fmt::format(".{}.weight", module))) return name;
  }
  return std::nullopt;
}

}  // namespace hone::arch
