#include "common/spec/ranks.h"

#include <absl/strings/ascii.h>

#include <map>
#include <ranges>
#include <set>

#include "common/base/json.h"
#include "common/spec/data_parts.h"
#include "common/spec/optimizers.h"

namespace hone::spec {
namespace {

using Words = google::protobuf::RepeatedPtrField<std::string>;

// Why a job cannot have the stage; empty if it can.
std::string why_not(const v1::JobSpec& spec, int stage) {
  const OptimizerChoice optimizer(spec);
  if (stage > 0 &&
      (optimizer.projects() || optimizer.kind().state == OptimizerKind::State::kFactors))
    return fmt::format("{} needs whole matrices, and so works only at stage 0", spec.optim());
  if (stage == 3 && spec.dtype() == "fp8")
    return "fp8 keeps a copy of every matrix, and so works only at stages 0 to 2";
  return "";
}

bool is_off_or_auto(const Json& value) {
  if (value.is_object() && value.contains("enabled")) return is_off_or_auto(value["enabled"]);
  if (value.is_object() && value.contains("device")) return value["device"] == "none";
  return value.is_null() || value == false || value == "auto";
}

struct Mapper {
  v1::JobSpec& spec;
  Problems& problems;
  std::vector<std::string>& notices;
  std::string stage_source = "zero_stage";

  void set_stage(std::int64_t stage, const std::string& source) {
    if (spec.has_zero_stage() && spec.zero_stage() != stage) {
      problems.add("{} asks for stage {}, and {} for stage {}", stage_source, spec.zero_stage(),
                   source, stage);
    }
    spec.set_zero_stage(stage);
    stage_source = source;
  }

  void set_offload(const std::string& source) {
    if (spec.has_offload_optimizer() && !spec.offload_optimizer())
      problems.add("offload_optimizer is false, but {} asks for it", source);
    spec.set_offload_optimizer(true);
  }

  void map_words(const std::string& key, const Words& words,
                 const std::map<std::string, int>& stages) {
    for (const std::string& typed : words) {
      const std::string word = absl::AsciiStrToLower(typed);
      if (stages.contains(word)) {
        set_stage(stages.at(word), key);
      } else if (word == "offload") {
        set_offload(key);
      } else if (word != "auto_wrap" && word != "false") {
        problems.add("{}: '{}' is not supported; Hone takes {}, offload and auto_wrap", key, typed,
                     fmt::join(std::views::keys(stages), ", "));
      }
    }
  }

  void note_idle(const char* key, const std::vector<std::string>& names) const {
    if (names.empty()) return;
    notices.push_back(fmt::format("{}: {} {} no effect: Hone divides and sends whole blocks", key,
                                  fmt::join(names, ", "), names.size() == 1 ? "has" : "have"));
  }

  void map_fsdp() {
    static const std::set<std::string> kIdle = {"version",
                                                "auto_wrap_policy",
                                                "transformer_layer_cls_to_wrap",
                                                "min_num_params",
                                                "backward_prefetch",
                                                "forward_prefetch",
                                                "limit_all_gathers",
                                                "use_orig_params",
                                                "sync_module_states",
                                                "cpu_ram_efficient_loading",
                                                "state_dict_type",
                                                "xla",
                                                "xla_fsdp_settings",
                                                "xla_fsdp_grad_ckpt"};
    const Json config =
        spec.has_fsdp_config() ? parse_object(spec.fsdp_config(), "fsdp_config") : Json::object();
    if (spec.fsdp().empty() || spec.fsdp(0) == "false") {
      if (!config.empty()) notices.emplace_back("fsdp_config has no effect: fsdp is off");
      return;
    }
    int whole = 3;
    std::vector<std::string> idle;
    for (const auto& [typed, value] : config.items()) {
      const std::string name = typed.starts_with("fsdp_") ? typed.substr(5) : typed;
      if (name == "reshard_after_forward" && value.is_boolean()) {
        whole = value == true ? 3 : 2;
      } else if ((name == "cpu_offload" || name == "offload_params") && value == true) {
        set_offload("fsdp_config");
      } else if (name == "activation_checkpointing" && value == true) {
        if (spec.gradient_checkpointing() == "false")
          problems.add("gradient_checkpointing is false, but fsdp_config asks for it");
        spec.set_gradient_checkpointing("true");
      } else if (kIdle.contains(name)) {
        idle.push_back(typed);
      } else if (!is_off_or_auto(value)) {
        problems.add("fsdp_config: {}: {} is not supported", typed, value.dump());
      }
    }
    note_idle("fsdp_config", idle);
    map_words("fsdp", spec.fsdp(),
              {{"true", whole}, {"full_shard", whole}, {"shard_grad_op", 2}, {"no_shard", 0}});
  }

  void map_zero(const Json& zero, std::vector<std::string>& idle) {
    static const std::set<std::string> kIdle = {
        "allgather_partitions", "allgather_bucket_size", "overlap_comm", "reduce_scatter",
        "reduce_bucket_size", "contiguous_gradients", "round_robin_gradients", "sub_group_size",
        // DeepSpeed takes these with or without `stage3_`.
        "gather_16bit_weights_on_model_save", "max_live_parameters", "max_reuse_distance",
        "prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold"};
    const auto stage = Fields(zero, "deepspeed: zero_optimization").get<std::int64_t>("stage", 0);
    if (stage < 0 || stage > 3) refuse("deepspeed: there is no stage {}", stage);
    set_stage(stage, "deepspeed");
    for (const auto& [name, value] : zero.items()) {
      const bool on_cpu = value.contains("device") && value["device"] == "cpu" &&
                          value.value("ratio", Json(1)) == 1;
      if ((name == "offload_optimizer" && on_cpu) || (name == "cpu_offload" && value == true)) {
        set_offload("deepspeed");
      } else if (kIdle.contains(name) || name.starts_with("stage3_")) {
        idle.push_back(name);
      } else if (name != "stage" && !is_off_or_auto(value)) {
        problems.add(
            "deepspeed: zero_optimization.{}: {} is not supported; Hone takes the stage, and "
            "offload_optimizer of all the state to the cpu",
            name, value.dump());
      }
    }
  }

  // Whether a setting says nothing that the job's own keys do not.
  bool repeats_the_job(const std::string& name, const Json& value) const {
    const std::int64_t batch = spec.per_device_train_batch_size();
    const std::int64_t passes = spec.gradient_accumulation_steps();
    const Json own = {
        {"train_micro_batch_size_per_gpu", batch},
        {"gradient_accumulation_steps", passes},
        {"train_batch_size", static_cast<double>(batch * passes) * spec.num_processes()},
        {"gradient_clipping", spec.max_grad_norm()}};
    if ((name == "fp16" || name == "bf16") && value.is_object()) {
      const Json enabled = value.value("enabled", Json(false));
      return (enabled == "auto" || enabled == (spec.dtype() == name)) &&
             value.value("loss_scale", Json(0)) == 0;
    }
    if (is_off_or_auto(value) || (own.contains(name) && own[name] == value)) return true;
    if (!value.contains("type") || !value.contains("params")) return false;
    const auto is_auto = [](const Json& setting) { return setting == "auto"; };
    const bool is_usual =
        name == "optimizer" ? value["type"] == "AdamW" && OptimizerChoice(spec).kind().id == "adamw"
                            : name == "scheduler" && value["type"] == "WarmupDecayLR" &&
                                  spec.lr_scheduler_type() == "linear";
    return is_usual && std::ranges::all_of(value["params"], is_auto);
  }

  void map_deepspeed() {
    static const std::set<std::string> kIdle = {"steps_per_print", "wall_clock_breakdown",
                                                "zero_allow_untested_optimizer",
                                                "zero_force_ds_cpu_optimizer"};
    const Json config = parse_object(spec.deepspeed(), "deepspeed");
    std::vector<std::string> idle;
    map_zero(config.value("zero_optimization", Json::object()), idle);
    for (const auto& [name, value] : config.items()) {
      if (kIdle.contains(name)) {
        idle.push_back(name);
      } else if (name != "zero_optimization" && !repeats_the_job(name, value)) {
        problems.add("deepspeed: {} is not supported as {}; leave it to the job's own keys", name,
                     value.dump());
      }
    }
    note_idle("deepspeed", idle);
    if (spec.dtype() == "fp16" && config.value("fp16", Json()).size() > 1)
      notices.emplace_back("deepspeed: only fp16.enabled has an effect: Hone scales as torch does");
  }
};

}  // namespace

void resolve_ranks(v1::JobSpec& spec, Problems& problems, std::vector<std::string>& notices) {
  // What follows reads keys that may be among them.
  if (problems.count() > 0) return;
  Mapper mapper{spec, problems, notices};
  mapper.map_words("sharded_ddp", spec.sharded_ddp(),
                   {{"simple", 1}, {"zero_dp_2", 2}, {"zero_dp_3", 3}});
  mapper.map_fsdp();
  if (spec.has_deepspeed()) problems.collect([&] { mapper.map_deepspeed(); });
  spec.clear_sharded_ddp();
  spec.clear_fsdp();
  spec.clear_fsdp_config();
  spec.clear_deepspeed();

  if (const std::string why = why_not(spec, spec.zero_stage()); !why.empty())
    problems.add("{} asks for stage {}, but {}", mapper.stage_source, spec.zero_stage(), why);
  if (spec.offload_optimizer() && !trains(spec))
    notices.emplace_back("offload_optimizer has no effect: nothing is trained");
  if (spec.num_processes() > 1) return;
  if (spec.zero_stage() > 0)
    notices.push_back(
        fmt::format("stage {} saves no memory: num_processes is 1", spec.zero_stage()));
  if (spec.has_log_level_replica() || spec.has_ddp_timeout())
    notices.emplace_back("log_level_replica and ddp_timeout have no effect: num_processes is 1");
}

std::vector<int> usable_stages(const v1::JobSpec& spec) {
  if (spec.has_zero_stage() || spec.num_processes() == 1)
    return {static_cast<int>(spec.zero_stage())};
  std::vector stages = {0, 1, 2, 3};
  std::erase_if(stages, [&](int stage) { return !why_not(spec, stage).empty(); });
  // At stage 0 every rank would keep all of the state on the host, which seldom has that room.
  if (spec.offload_optimizer() && stages.size() > 1) stages.erase(stages.begin());
  return stages;
}

}  // namespace hone::spec
