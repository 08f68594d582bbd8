#include "data/prepare/cambrian_description.h"

#include <absl/strings/numbers.h>

#include "arch/families/cambrian.h"
#include "arch/families/families.h"
#include "common/formats/model_folder.h"
#include "common/formats/tensor_files.h"
#include "common/spec/adapters.h"
#include "common/spec/keys.h"
#include "common/spec/resolve.h"
#include "data/chat/built_in_templates.h"
#include "data/chat/text_files.h"
#include "data/examples/token_file.h"
#include "data/images/processor.h"
#include "data/prepare/report.h"
#include "data/tokenizers/tokenizer_files.h"

namespace hone::data {
namespace {

constexpr const char* kAreasKey = "mm_vision_tower_aux_token_len_list";

Json own_config(const Task& task) {
  return read_optional_json(fs::path(task.inputs().at(spec::kModelKey)) / "config.json");
}

template <class Texts>
std::vector<std::int64_t> whole_numbers(const Texts& texts, const char* key) {
  std::vector<std::int64_t> numbers;
  for (const std::string& text : texts) {
    if (!absl::SimpleAtoi(text, &numbers.emplace_back()))
      refuse("{}: '{}' is no whole number", key, text);
  }
  return numbers;
}

// The job's keys for the shape of a Cambrian, by their names in its config: those that are set, or
// all.
Json shape_of(const v1::JobSpec& spec, bool with_defaults) {
  Json shape = Json::object();
  for (const char* key :
       {"image_token_len", "num_query_group", "vision_hidden_size", "connector_depth",
        "num_of_vision_sampler_layers", "start_of_vision_sampler_layers",
        "stride_of_vision_sampler_layers", "mm_vision_select_layer"}) {
    const spec::Field* field = spec::find_field(key);
    if (with_defaults || spec::is_set(spec, *field))
      shape[key] = v1::JobSpec::GetReflection()->GetInt64(spec, field);
  }
  if (with_defaults || spec.has_connector_only()) shape["connector_only"] = spec.connector_only();
  if (with_defaults) {
    shape["query_num_list"] = Json::array({spec.image_token_len()});
    shape[kAreasKey] = std::vector(spec.vision_tower_aux_list_size(), spec.image_token_len());
  }
  if (!spec.query_num_list().empty())
    shape["query_num_list"] = whole_numbers(spec.query_num_list(), "query_num_list");
  if (!spec.vision_tower_aux_token_len_list().empty())
    shape[kAreasKey] =
        whole_numbers(spec.vision_tower_aux_token_len_list(), "vision_tower_aux_token_len_list");
  return shape;
}

Json new_cambrian_config(Json config, const v1::JobSpec& spec) {
  if (spec::uses_lora(spec) || !spec::trains(spec))
    refuse(
        "{} starts a new model, which has no folder yet for an adapter or a measurement to refer "
        "to: "
        "train its connector first, with freeze_language_model, and give the result as the model",
        spec::kTowersKey);
  const auto type = Fields(config, "config.json").require<std::string>("model_type");
  if (type != "llama" && type != "phi3")
    refuse("a Cambrian's language model may be a llama or a phi3, and this one is {}", type);
  config.update(shape_of(spec, /*with_defaults=*/true));
  config.update(
      {{"model_type", "cambrian_" + type},
       {"architectures",
        {type == "llama" ? "CambrianLlamaForCausalLM" : "CambrianPhi3ForCausalLM"}},
       {"use_mm_proj", true},
       {"mm_projector_type", "sva"},
       {"mm_vision_select_feature", "patch"},
       {"mm_use_im_start_end", false},
       {"mm_use_im_patch_token", false},
       {"image_aspect_ratio", "pad"},
       {arch::kTowerNamesKey, std::vector<std::string>(spec.vision_tower_aux_list_size())}});
  return config;
}

void check_shape(const Json& config, const v1::JobSpec& spec) {
  if (spec.has_pretrain_mm_mlp_adapter())
    refuse(
        "pretrain_mm_mlp_adapter is for a new Cambrian, and this model has its connector already");
  const Json shape = shape_of(spec, /*with_defaults=*/false);
  for (const auto& [key, value] : shape.items()) {
    if (config.contains(key) && config[key] != value)
      refuse("the job asks for {} {}, and the model has {}", key, value.dump(), config[key].dump());
  }
}

// A published Cambrian has its language model's template, or none.
void set_published_template(const fs::path& folder, const arch::TokenizerRules& rules) {
  if (!has_tokenizer(folder)) return;
  const auto tokens = read_tokenizer(folder, rules).added_tokens;
  const char* name = tokens.contains("<|eot_id|>")   ? "cambrian_llama3"
                     : tokens.contains("<|im_end|>") ? "cambrian_chatml"
                     : tokens.contains("<|end|>")    ? "cambrian_phi3"
                                                     : "cambrian_vicuna";
  set_templates(folder, {{kDefaultTemplate, built_in_templates().at(name)}});
}

bool adapter_has_towers(const Task& task) {
  const auto adapter = find_input(task, spec::kAdapterKey);
  return adapter &&
         std::ranges::any_of(TensorFiles(*adapter, kAdapterStem).tensors(), [](const auto& entry) {
           return entry.first.find(".vision_tower_aux_list.") != std::string::npos;
         });
}

}  // namespace

bool is_cambrian(const Task& task) {
  return !task.job().spec().vision_tower_aux_list().empty() ||
         own_config(task).contains(arch::kTowerNamesKey);
}

bool starts_new_model(const Task& task) {
  return task.job().spec().has_vision_tower() ||
         (is_cambrian(task) && !own_config(task).contains(arch::kTowerNamesKey));
}

std::map<std::size_t, std::string> outside_towers(const v1::JobSpec& spec, const fs::path& model) {
  Fields config(read_optional_json(model / "config.json"), "config.json");
  const auto named = config.get<std::vector<std::string>>(arch::kTowerNamesKey, {});
  const auto entries = config.get<std::vector<Json>>(kTowerConfigsKey, {});
  const std::vector given(spec.vision_tower_aux_list().begin(), spec.vision_tower_aux_list().end());
  if (!given.empty() && !named.empty() && given.size() != named.size())
    refuse("{} has {} towers, and the model {}", spec::kTowersKey, given.size(), named.size());
  std::map<std::size_t, std::string> towers;
  for (std::size_t number = 0; const std::string& name : given.empty() ? named : given) {
    if (number >= entries.size() || !Fields(entries[number], "config.json").get("is_stored", false))
      towers[number] = name;
    ++number;
  }
  return towers;
}

void describe_cambrian(const Task& task, Reporter& reporter) {
  const v1::JobSpec& spec = task.job().spec();
  const fs::path model = task.inputs().at(spec::kModelKey);
  Json config = own_config(task);
  const bool is_new = starts_new_model(task);
  const bool is_published = !is_new && !config.contains(kTowerConfigsKey);
  is_new ? static_cast<void>(config = new_cambrian_config(config, spec))
         : check_shape(config, spec);

  // A result has the towers that the Hub cannot give again.
  const bool changes_towers = !spec.freeze_vision_tower() || adapter_has_towers(task) ||
                              Fields(config, "config.json").get("unfreeze_mm_vision_tower", false);
  const auto& commits = task.job().summary().frozen_model_commits();
  const auto outside = outside_towers(spec, model);
  for (const auto& [number, name] : outside) {
    const std::string key = spec::tower_key(number);
    const fs::path folder = task.inputs().at(key);
    const std::string commit = commits.contains(key) ? commits.at(key) : "";
    const bool is_folder = name.starts_with('/');
    Json& entry = config[kTowerConfigsKey][number];
    // A folder that stands in for a Cambrian's tower reads the same pixels.
    if (is_new || !is_folder)
      config[arch::kTowerNamesKey][number] = is_folder ? fs::path(name).filename().string() : name;
    entry = arch::describe_cambrian_tower(read_json(folder / "config.json"),
                                          read_image_settings(folder));
    entry.update({{"commit", commit}, {"is_stored", commit.empty() || changes_towers}});
  }
  if (std::cmp_less(outside.size(), spec.vision_tower_aux_list_size()))
    reporter.info("the model's files have {} of its towers, which are taken from there",
                  spec.vision_tower_aux_list_size() - outside.size());

  const fs::path to = made_description(task);
  write_text_files(model, model, {}, {}, to);
  write_json(to / "config.json", config);
  const arch::Architecture described = arch::parse_architecture(config);
  if (is_published) set_published_template(to, described.tokenizer);
}

void note_image_position(const Task& task) {
  for_each_example(MappedFile(tokens_path(task.output_dir(), spec::kTrainKey)),
                   [&](const Example& packed) {
                     for (const Example& example : unpack({&packed, 1})) {
                       const auto image = std::ranges::find_if(example.ids, is_image_id);
                       if (image == example.ids.end()) continue;
                       edit_json(made_description(task) / "config.json",
                                 {{"image_position", image - example.ids.begin()}});
                       return false;
                     }
                     return true;
                   });
}

}  // namespace hone::data
