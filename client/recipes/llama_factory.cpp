// The keys and defaults of LLaMA-Factory that have no plain synonym, and its dataset_info.json.
#include <cmath>

#include "client/recipes/recipe.h"
#include "common/base/text.h"

namespace hone::client {
namespace {

constexpr const char* kCatalogue = "dataset_info.json";

// A list, or names with commas between them.
std::vector<std::string> items_of(const Json& value) {
  if (value.is_null()) return {};
  return value.is_array() ? value.get<std::vector<std::string>>()
                          : spec::split_list(value.get<std::string>(), ",");
}

// Returns whether the rows are plain text.
bool take_stage(Recipe& recipe) {
  const std::string stage = recipe.take("stage", "sft");
  const std::string loss = recipe.take("pref_loss", "sigmoid");
  if (stage != "sft" && stage != "pt" && stage != "rm" && stage != "dpo" && stage != "kto")
    refuse(
        "stage: Hone has no {}; its methods are sft, dpo, kto, reward, classify, grpo and distill",
        stage);
  if (stage == "dpo" && loss != "sigmoid" && loss != "hinge" && loss != "ipo")
    refuse("pref_loss: Hone has no {}", loss);
  if (stage == "pt") recipe.assume("packing", true);
  if (stage != "sft" && stage != "pt") recipe.set("method", stage == "rm" ? "reward" : stage);
  if (stage == "dpo") recipe.set("loss_type", loss);
  if (stage == "dpo" || stage == "kto") recipe.assume("pref_beta", 0.1);
  recipe.set("label_smoothing", recipe.take("dpo_label_smoothing"));
  recipe.set("desirable_weight", recipe.take("kto_chosen_weight"));
  recipe.set("undesirable_weight", recipe.take("kto_rejected_weight"));
  return stage == "pt";
}

void take_tuning(Recipe& recipe) {
  const std::string type = recipe.take("finetuning_type", "lora");
  if (type != "lora" && type != "full")
    refuse("finetuning_type: Hone has lora and full, and no {}", type);
  if (type == "full") return recipe.drop_starting_with({"lora_"});
  recipe.assume("lora_rank", 8);
  if (const Json targets = recipe.take("lora_target", "all"); targets != "all")
    recipe.set("lora_target_modules", targets);
  if (const Json bits = recipe.take("quantization_bit"); bits == 4 || bits == 8) {
    recipe.set(fmt::format("load_in_{}bit", bits.dump()), true);
  } else if (!bits.is_null()) {
    recipe.leave_out("quantization_bit", "Hone holds a base in 4 or in 8 bits");
  }
  recipe.set("use_bnb_nested_quant", recipe.take("double_quantization"));
}

class Catalogue {
 public:
  // Its recipes are run from the top of a checkout, and lie some folders below that.
  Catalogue(Recipe& recipe, bool is_plain_text) : recipe_(recipe), is_plain_text_(is_plain_text) {
    const fs::path named = folder_ = recipe.take("dataset_dir", "data").get<std::string>();
    for (fs::path above = fs::absolute(recipe.file());
         !fs::exists(folder_ / kCatalogue) && above.has_relative_path();)
      folder_ = (above = above.parent_path()) / named;
    entries_ = read_optional_json(folder_ / kCatalogue);
  }

  // Null if it is not listed.
  Json entry_for(const std::string& name) {
    if (!entries_.contains(name)) {
      recipe_.leave_out("the data set " + name,
                        fmt::format("no {} under dataset_dir describes it", kCatalogue));
      return nullptr;
    }
    Fields theirs(entries_[name], fmt::format("{}: {}", kCatalogue, name));
    const auto id = theirs.find<std::string>("hf_hub_url");
    Json ours = {
        {"path", id ? *id : (folder_ / theirs.require<std::string>("file_name")).string()}};
    if (const auto subset = theirs.find<std::string>("subset"); id && subset)
      ours["name"] = *subset;
    if (const auto inner = theirs.find<std::string>("folder"); id && inner)
      ours["data_dir"] = *inner;
    const double rows = std::min(most_rows_, theirs.get("num_samples", HUGE_VAL));
    ours["split"] = theirs.get<std::string>("split", "train") +
                    (std::isfinite(rows) ? fmt::format("[:{:.0f}]", rows) : "");
    take_names(theirs.get("columns", Json::object()), theirs.get("tags", Json::object()));
    return ours;
  }

 private:
  void take_names(const Json& columns, const Json& tags) {
    static const std::map<std::string, std::string> kColumns = {{"prompt", "instruction"},
                                                                {"query", "input"},
                                                                {"response", "output"},
                                                                {"kto_tag", "label"}};
    for (const auto& [role, theirs] : columns.items()) {
      if (role == "messages" && theirs == "conversations") continue;
      recipe_.rename_column(theirs, role == "prompt" && is_plain_text_ ? "text"
                                    : kColumns.contains(role)          ? kColumns.at(role)
                                                                       : role);
    }
    for (const std::string role : {"user", "assistant", "system"}) {
      if (const std::string theirs = tags.value(role + "_tag", role); theirs != role)
        roles_[theirs] = role;
    }
    if (!roles_.empty()) recipe_.set("rename_roles", roles_);
  }

  Recipe& recipe_;
  bool is_plain_text_;
  double most_rows_ = recipe_.take_number("max_samples", HUGE_VAL);
  fs::path folder_;
  Json entries_;
  Json roles_ = Json::object();
};

void take_datasets(Recipe& recipe, bool is_plain_text) {
  Catalogue catalogue(recipe, is_plain_text);
  const std::string strategy = recipe.take("mix_strategy", "concat");
  const Json given = recipe.take("interleave_probs");
  const Json shares = given.is_string()
                          ? parse_json("[" + given.get<std::string>() + "]", "interleave_probs")
                          : given;
  Json mixture = Json::array();
  for (std::size_t number = 0; const std::string& name : items_of(recipe.take("dataset"))) {
    Json entry = catalogue.entry_for(name);
    const Json share = shares.is_null() ? Json(1) : shares.at(number++);
    if (entry.is_null()) continue;
    if (strategy != "concat") entry[strategy == "interleave_under" ? "fraction" : "weight"] = share;
    mixture.push_back(entry);
  }
  if (!mixture.empty()) recipe.set("datasets", mixture);
  Json sets = Json::object();
  for (const std::string& name : items_of(recipe.take("eval_dataset"))) {
    if (const Json entry = catalogue.entry_for(name); !entry.is_null()) sets[name] = entry;
  }
  if (!sets.empty()) recipe.set("validation_sets", sets);
  if (const Json held_out = recipe.take("val_size", 0); held_out != 0)
    recipe.set("test_split_size", held_out);
}

}  // namespace

void translate_llama_factory(Recipe& recipe) {
  take_datasets(recipe, take_stage(recipe));
  take_tuning(recipe);
  recipe.take_template("template");
  recipe.learn_prompts_if("train_on_prompt");
  recipe.assume("cutoff_len", 2048);
  if (recipe.take("pure_bf16") == true) recipe.set("bf16", true);
  if (const Json thinks = recipe.take("enable_thinking"); !thinks.is_null())
    recipe.set("chat_template_kwargs", {{"enable_thinking", thinks}});
  recipe.drop_starting_with({"flash_attn", "plot_loss", "enable_liger_kernel", "use_unsloth",
                             "resize_vocab", "ddp_timeout", "quantization_method", "preprocessing_",
                             "dataloader_", "swanlab_", "use_swanlab"});
}

}  // namespace hone::client
