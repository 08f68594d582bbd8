// The keys and defaults of Axolotl that have no plain synonym.
#include "client/recipes/recipe.h"

namespace hone::client {
namespace {

void take_method(Recipe& recipe) {
  const std::string method = recipe.take("rl", "sft");
  if (method != "sft" && method != "dpo" && method != "ipo" && method != "kto" && method != "grpo")
    refuse("rl: Hone has no {}; its methods are sft, dpo, kto, reward, classify, grpo and distill",
           method);
  if (method != "sft") recipe.set("method", method == "ipo" ? "dpo" : method);
  if (method == "ipo") recipe.set("loss_type", "ipo");
  if (recipe.take("reward_model") == true) recipe.set("method", "reward");
  for (const char* key : {"desirable_weight", "undesirable_weight"})
    recipe.set(key, recipe.take(std::string("kto_") + key));
  recipe.set("label_smoothing", recipe.take("dpo_label_smoothing"));
  const Json nested = recipe.take("trl", Json::object());
  for (const auto& [key, value] : nested.items()) recipe.assume(key, value);
  if (!recipe.take("reward_funcs").is_null())
    recipe.leave_out("reward_funcs",
                     "give the functions to the Python client, or use graders or a reward_command");
}

void take_adapter(Recipe& recipe) {
  const Json adapter = recipe.take("adapter");
  const bool adapts_all = recipe.take("lora_target_linear") == true;
  if (adapter != "lora" && adapter != "qlora") {
    if (!adapter.is_null()) refuse("adapter: Hone has LoRA and QLoRA, and no {}", adapter.dump());
    return recipe.drop_starting_with({"lora_", "peft_"});
  }
  recipe.assume("lora_r", 8);
  if (adapter == "qlora") recipe.assume("load_in_4bit", true);
  if (adapts_all) recipe.take("lora_target_modules");
}

// What its `type` and its `field_` keys say of the rows' columns.
void take_columns(Recipe& recipe, Json& entry, const std::string& place) {
  const Json type = entry.value("type", Json());
  entry.erase("type");
  if (type.is_object()) entry.update(type);
  if (type == "completion") recipe.name_text_column(entry.value("field", "text"));
  entry.erase("field");
  if (entry.value("field_messages", Json()) == "conversations") entry.erase("field_messages");
  for (const std::string column : {"messages", "instruction", "input", "output", "system", "tools",
                                   "prompt", "chosen", "rejected", "completion", "label"}) {
    recipe.rename_column(entry.value("field_" + column, Json()), column);
    entry.erase("field_" + column);
  }
  const Json roles = entry.value("roles", Json::object());
  entry.erase("roles");
  for (const auto& [ours, names] : roles.items()) {
    for (const Json& theirs : names) recipe.rename_role(theirs, ours);
  }
  const Json mappings = entry.value("message_property_mappings", Json());
  for (const auto& [ours, theirs] : mappings.items()) entry["message_field_" + ours] = theirs;
  entry.erase("message_property_mappings");
  // Hone knows ShareGPT's names by itself.
  for (const auto& [ours, known] : {std::pair("role", "from"), std::pair("content", "value")}) {
    const std::string key = std::string("message_field_") + ours;
    if (entry.value(key, Json()) != known) recipe.rename_column(entry.value(key, Json()), ours);
    entry.erase(key);
  }
  if (!type.is_string() || type == "completion" ||
      type.get<std::string>().starts_with("chat_template"))
    return;
  recipe.leave_out(place + ".type", fmt::format("Hone tells rows by their columns, and writes them "
                                                "with the chat template, not as {} does",
                                                type.get<std::string>()));
}

Json entry_for(Recipe& recipe, Json theirs, const std::string& place) {
  if (theirs.is_string()) return theirs;
  take_columns(recipe, theirs, place);
  // Hone finds these by itself.
  const Json usual = {{"ds_type", nullptr},
                      {"roles_to_train", Json::array({"assistant"})},
                      {"train_on_eos", "turn"}};
  Json ours = Json::object();
  for (const auto& [key, value] : theirs.items()) {
    if (value.is_null() || (usual.contains(key) && (usual[key].is_null() || usual[key] == value)))
      continue;
    if (key == "path" || key == "name" || key == "split" || key == "data_files" ||
        key == "revision") {
      ours[key] = value;
    } else {
      recipe.leave_out(fmt::format("{}.{}", place, key), "Hone has no such setting");
    }
  }
  return ours;
}

void take_data(Recipe& recipe) {
  Json mixture = Json::array();
  for (const char* key : {"datasets", "pretraining_dataset"}) {
    for (const Json& entry : recipe.take(key, Json::array()))
      mixture.push_back(entry_for(recipe, entry, fmt::format("{}.{}", key, mixture.size())));
  }
  if (!mixture.empty()) recipe.set("datasets", mixture);
  Json sets = Json::object();
  for (const Json& entry : recipe.take("test_datasets", Json::array())) {
    const std::size_t number = sets.size();
    sets[fmt::format("set{}", number)] =
        entry_for(recipe, entry, fmt::format("test_datasets.{}", number));
  }
  if (!sets.empty()) recipe.set("validation_sets", sets);
  const Json held_out = recipe.take("val_set_size", 0);
  if (held_out != 0) recipe.set("test_split_size", held_out);
  if (held_out == 0 && sets.empty()) recipe.drop_starting_with({"eval"});
  recipe.learn_prompts_if("train_on_inputs");
  recipe.take_template("chat_template");
}

// Axolotl adds those that the tokenizer lacks.
void take_special_tokens(Recipe& recipe) {
  const Json tokens = recipe.take("special_tokens", Json::object());
  Json special = tokens.value("additional_special_tokens", Json::array());
  for (const auto& [role, token] : tokens.items()) {
    if (role == "eos_token") {
      recipe.set(role, token);
      if (std::ranges::count(special, token) == 0) special.push_back(token);
    } else if (role != "additional_special_tokens") {
      recipe.leave_out("special_tokens." + role,
                       role == "pad_token" ? "Hone does not pad" : "the tokenizer keeps its own");
    }
  }
  Json plain = Json::array();
  std::ranges::copy_if(recipe.take("tokens", Json::array()), std::back_inserter(plain),
                       [&](const Json& token) { return std::ranges::count(special, token) == 0; });
  if (!special.empty()) recipe.set("additional_special_tokens", special);
  if (!plain.empty()) recipe.set("added_tokens", plain);
}

void take_intervals(Recipe& recipe) {
  const double epochs = recipe.take_number("num_epochs", 1);
  recipe.set("num_train_epochs", epochs);
  for (const std::string kind : {"eval", "save"}) {
    const double an_epoch = recipe.take_number(kind + "s_per_epoch", 0);
    if (an_epoch == 1) recipe.set(kind + "_strategy", "epoch");
    if (an_epoch > 1 && an_epoch * epochs > 1) recipe.set(kind + "_steps", 1 / (an_epoch * epochs));
  }
}

void take_reports(Recipe& recipe) {
  Json trackers = Json::array();
  if (!recipe.take("wandb_project").is_null()) trackers.push_back("wandb");
  if (!recipe.take("mlflow_tracking_uri").is_null() || recipe.take("use_mlflow") == true)
    trackers.push_back("mlflow");
  if (recipe.take("use_tensorboard") == true) trackers.push_back("tensorboard");
  if (!trackers.empty()) recipe.set("report_to", trackers);
  recipe.set("run_name", recipe.take("wandb_name"));
  if (const Json id = recipe.take("hub_model_id"); !id.is_null()) {
    recipe.set("hub_model_id", id);
    recipe.set("push_to_hub", true);
  }
}

}  // namespace

void translate_axolotl(Recipe& recipe) {
  take_method(recipe);
  take_adapter(recipe);
  take_data(recipe);
  take_special_tokens(recipe);
  take_intervals(recipe);
  take_reports(recipe);
  if (const Json bf16 = recipe.take("bf16"); bf16 != "auto") recipe.set("bf16", bf16);
  if (recipe.take("gradient_checkpointing", false) != false)
    recipe.set("gradient_checkpointing", true);
  recipe.assume("sequence_len", 512);
  recipe.assume("micro_batch_size", 1);
  recipe.assume("lr_scheduler", "cosine");
  recipe.drop_starting_with({"flash_",
                             "xformers_",
                             "sdp_",
                             "flex_",
                             "liger_",
                             "plugins",
                             "cut_cross_entropy",
                             "lora_mlp_kernel",
                             "lora_qkv_kernel",
                             "lora_o_kernel",
                             "pad_to_sequence_len",
                             "dataset_prepared_path",
                             "dataset_processes",
                             "model_type",
                             "tokenizer_type",
                             "strict",
                             "wandb_",
                             "mlflow_",
                             "loss_watchdog_",
                             "eval_table_",
                             "eval_max_new_tokens",
                             "lora_fan_in_fan_out"});
}

}  // namespace hone::client
