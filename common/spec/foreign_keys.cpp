#include "common/spec/foreign_keys.h"

#include <fmt/format.h>

#include <map>

#include "common/base/text.h"
#include "common/spec/keys.h"

namespace hone::spec {
namespace {

constexpr bool kInert = false;
constexpr bool kRefused = true;

std::vector<ForeignKeys> inert_keys() {
  return {
      {kInert,
       {"project", "trackio_space_id", "trackio_bucket_id", "trackio_static_space_id",
        "disable_tqdm", "logging_nan_inf_filter", "debug", "include_num_input_tokens_seen",
        "include_tokens_per_second"},
       "Hone reports to the job's log, trainer_state.json and Prometheus"},
      {kInert, {"hub_strategy", "hub_always_push"}, "only the result is pushed, once it is there"},
      {kInert,
       {"push_to_hub_model_id", "push_to_hub_organization", "push_to_hub_token"},
       "`hub_model_id` and `hub_token` say where to push"},
      {kInert, {"loraplus_lr_embedding"}, "LoRA adapts no embeddings"},
      {kInert, {"cache_dir"}, "the worker takes the Hub's cache from HF_HOME"},
      {kInert,
       {"dataloader_num_workers", "dataloader_pin_memory", "dataloader_persistent_workers",
        "dataloader_prefetch_factor", "dataloader_multiprocessing_context", "dataloader_in_order",
        "dataset_num_proc", "preprocessing_num_workers", "remove_unused_columns",
        "length_column_name", "use_fast_tokenizer", "streaming", "dataset_streaming",
        "lazy_preprocess"},
       "rows are tokenised once, before the job takes a device"},
      {kInert,
       {"torch_compile", "torch_compile_backend", "torch_compile_mode", "torchdynamo",
        "use_liger_kernel", "liger_kernel_config", "attn_implementation", "use_cache",
        "fp16_backend", "half_precision_backend", "fp16_opt_level", "jit_mode_eval"},
       "Hone runs its own kernels"},
      {kInert,
       {"per_device_eval_batch_size", "eval_accumulation_steps", "auto_find_batch_size",
        "padding_free", "pad_to_multiple_of", "pad_to_max_length", "pad_token",
        "gradient_checkpointing_kwargs", "activation_offloading", "torch_empty_cache_steps",
        "low_cpu_mem_usage", "precompute_ref_batch_size", "ignore_pad_token_for_loss"},
       "Hone lays out passes and memory itself, without padding"},
      {kInert,
       {"prediction_loss_only", "eval_do_concat_batches", "eval_use_gather_object",
        "include_for_metrics", "include_inputs_for_metrics", "batch_eval_metrics", "bf16_full_eval",
        "fp16_full_eval"},
       "evaluation runs in the training dtype, and generates only under predict_with_generate"},
      {kInert,
       {"save_safetensors", "restore_callback_states_from_checkpoint", "enable_jit_checkpoint"},
       "checkpoints are safetensors with all their state, and a job that is stopped saves first"},
      {kInert,
       {"local_rank", "log_on_each_node", "save_on_each_node", "average_tokens_across_devices",
        "ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers",
        "ddp_static_graph", "ddp_backend", "ignore_bias_buffers"},
       "Hone starts and connects a job's ranks itself, and they train as one"},
      {kInert,
       {"bnb_4bit_quant_storage", "bnb_4bit_compute_dtype"},
       "4-bit weights are held as bytes, and multiplied in `dtype`"},
  };
}

std::vector<ForeignKeys> inert_keys_of_methods() {
  return {
      {kInert,
       {"f_alpha_divergence_coef", "discopop_tau", "ref_model_mixup_alpha", "ref_model_sync_steps"},
       "they tune variants of DPO that Hone lacks"},
      {kInert,
       {"use_vllm",
        "vllm_mode",
        "vllm_model_impl",
        "vllm_enable_sleep_mode",
        "vllm_server_base_url",
        "vllm_server_host",
        "vllm_server_port",
        "vllm_server_timeout",
        "vllm_group_port",
        "vllm_gpu_memory_utilization",
        "vllm_max_model_length",
        "vllm_tensor_parallel_size",
        "vllm_importance_sampling_correction",
        "vllm_importance_sampling_mode",
        "vllm_importance_sampling_clip_max",
        "vllm_importance_sampling_clip_min",
        "vllm_importance_sampling_cap",
        "use_transformers_paged",
        "use_transformers_continuous_batching",
        "transformers_continuous_batching_config",
        "cache_implementation",
        "ds3_gather_for_generation"},
       "the trainer writes its answers itself, with the weights that it trains"},
      {kInert,
       {"sapo_temperature_neg", "sapo_temperature_pos", "vespo_k_pos", "vespo_lambda_pos",
        "vespo_k_neg", "vespo_lambda_neg", "entropy_coef_min", "entropy_coef_max",
        "entropy_coef_delta", "entropy_target", "max_tool_calling_iterations"},
       "they tune variants of GRPO that Hone lacks"},
      {kInert,
       {"log_multimodal", "log_unique_prompts", "log_completions_hub_repo"},
       "a few answers go into the job's log"},
      {kInert, {"image_position"}, "an image is found wherever it stands in a row"},
      {kInert, {"metric_name"}, "a classifier is measured by accuracy and F1, or by `mse`"},
      {kInert,
       {"ignore_mismatched_sizes"},
       "a head with another number of labels is always made anew"},
      {kInert,
       {"shuffle_train_dataset"},
       "`train_sampling_strategy` decides the order, and is random unless set"},
  };
}

std::vector<ForeignKeys> refused_keys() {
  return {
      {kRefused,
       {"accelerator_config", "parallelism_config"},
       "use `num_processes` and `zero_stage`"},
      {kRefused,
       {"lora_task_type"},
       "it follows from the model",
       {"causal_lm", "seq_2_seq_lm", "seq_cls"}},
      {kRefused,
       {"generation_config"},
       "change generation_config.json in a copy of the model's folder"},
      {kRefused,
       {"resize_position_embeddings"},
       "lower `max_source_length` to the model's positions"},
      {kRefused,
       {"mm_use_im_start_end", "mm_use_im_patch_token"},
       "an image gets no further tokens"},
      {kRefused, {"mm_vision_select_feature"}, "a tower gives its patches", {"patch"}},
      {kRefused, {"freeze_backbone", "freeze_mm_mlp_adapter"}, "use `freeze_language_model`"},
      {kRefused, {"lang"}, "use `source_lang` and `target_lang`"},
      {kRefused, {"ld_alpha", "use_weighting"}, "every token and every pair weighs the same"},
      {kRefused, {"sync_ref_model"}, "the reference stays the model as the job found it"},
      {kRefused, {"f_divergence_type"}, "DPO's divergence is the reverse KL", {"reverse_kl"}},
      {kRefused, {"top_entropy_quantile"}, "every token is learnt", {"1", "1.0"}},
      {kRefused,
       {"entropy_coef", "use_adaptive_entropy"},
       "the loss has no term for entropy",
       {"0.0"}},
      {kRefused, {"off_policy_mask_threshold"}, "use `epsilon` and `delta`"},
      {kRefused,
       {"multi_objective_aggregation"},
       "the rewards are summed first",
       {"sum_then_normalize"}},
      {kRefused,
       {"generation_kwargs", "vllm_structured_outputs_regex"},
       "use `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty`"},
      {kRefused, {"cast_lm_head_to_fp32"}, "the head runs in `dtype`, and its softmax in fp32"},
      {kRefused, {"seq_kd"}, "write the teacher's answers with `hone predict`, and train on those"},
      {kRefused, {"remove_columns"}, "fields that are not named are not read"},
      {kRefused, {"remove_splits"}, "splits that are not named are not read"},
      {kRefused, {"label_names"}, "name the field `labels`", {"labels"}},
      {kRefused, {"shuffle_seed"}, "use `train_sampling_strategy`"},
      {kRefused, {"ignore_data_skip"}, "a resumed job always goes on with the next examples"},
      {kRefused, {"dataset_kwargs"}, "rows of `input_ids` are taken as they are"},
      {kRefused,
       {"model_init_kwargs", "teacher_model_init_kwargs"},
       "give `dtype`, `model_revision` and the like as keys of their own"},
      {kRefused,
       {"config_name", "config_overrides", "tokenizer_name"},
       "change the files in a copy of the model's folder"},
  };
}

}  // namespace

const std::map<std::string, std::string>& synonyms() {
  static const std::map<std::string, std::string> kSameMeaning = {
      {"base_model", "model_name_or_path"},
      {"model_name", "model_name_or_path"},
      {"revision_of_model", "model_revision"},
      {"hf_hub_token", "hub_token"},
      {"sequence_len", "max_length"},
      {"cutoff_len", "max_length"},
      {"sample_packing", "packing"},
      {"neat_packing", "packing"},
      {"eval_sample_packing", "eval_packing"},
      {"max_samples", "max_train_samples"},
      {"batch_size", "per_device_train_batch_size"},
      {"micro_batch_size", "per_device_train_batch_size"},
      {"train_batch_size", "per_device_train_batch_size"},
      {"num_epochs", "num_train_epochs"},
      {"epochs", "num_train_epochs"},
      {"n_epochs", "num_train_epochs"},
      {"lr", "learning_rate"},
      {"lr_scheduler", "lr_scheduler_type"},
      {"optimizer", "optim"},
      {"lora_rank", "lora_r"},
      {"lora_target", "lora_target_modules"},
      {"target_modules", "lora_target_modules"},
      {"target_parameters", "lora_target_parameters"},
      {"additional_target", "modules_to_save"},
      {"peft_use_rslora", "use_rslora"},
      {"lora_model_dir", "adapter_name_or_path"},
      {"template", "chat_template"},
      {"chat_template_jinja", "chat_template"},
      {"max_new_tokens", "max_completion_length"},
      {"rl", "method"},
      {"stage", "method"},
      {"rl_beta", "beta"},
      {"pref_beta", "beta"},
      {"pref_loss", "loss_type"},
      {"train_split_name", "dataset_train_split"},
      {"validation_split_name", "dataset_test_split"},
      {"peft_use_dora", "use_dora"},
      {"tokens", "added_tokens"},
      {"add_tokens", "added_tokens"},
      {"add_special_tokens", "additional_special_tokens"},
      {"new_special_tokens", "additional_special_tokens"},
      {"eval_file", "validation_file"}};
  return kSameMeaning;
}

const std::map<std::string, std::string>& ways_instead() {
  static const std::map<std::string, std::string> kInstead = {
      {"adapter", "set lora_r for LoRA, and also load_in_4bit for QLoRA"},
      {"finetuning_type", "set lora_r for LoRA; without it, every weight is trained"},
      {"quantization_bit", "set load_in_4bit"},
      {"val_set_size", "validation_split_percentage takes the share in percent"},
      {"val_size", "validation_split_percentage takes the share in percent"},
      {"dataset", "give a train_file or a dataset_name"},
      {"train_on_inputs",
       "set assistant_only_loss and completion_only_loss to false to learn prompts"},
      {"train_on_prompt",
       "set assistant_only_loss and completion_only_loss to false to learn prompts"},
      {"lora_target_linear", "every linear layer is adapted unless lora_target_modules names some"},
      {"flash_attention", "Hone chooses its own kernels"},
      {"flash_attn", "Hone chooses its own kernels"},
      {"max_prompt_length", "max_length limits a prompt and its answer together"},
      {"num_labels", "method: classify counts the labels of the rows"}};
  return kInstead;
}

std::string advice_for_key(const std::string& key) {
  if (synonyms().contains(key)) return fmt::format("; did you mean '{}'?", synonyms().at(key));
  if (ways_instead().contains(key)) return "; " + ways_instead().at(key);
  static const std::vector<std::string> kKnown = [] {
    std::vector<std::string> names = all_names();
    for (const ForeignKeys& keys : foreign_keys())
      names.insert(names.end(), keys.names.begin(), keys.names.end());
    return names;
  }();
  return suggestion(key, kKnown);
}

const std::vector<ForeignKeys>& foreign_keys() {
  static const std::vector<ForeignKeys> kKeys = [] {
    std::vector<ForeignKeys> all = inert_keys();
    for (const ForeignKeys& keys : inert_keys_of_methods()) all.push_back(keys);
    for (const ForeignKeys& keys : refused_keys()) all.push_back(keys);
    return all;
  }();
  return kKeys;
}

}  // namespace hone::spec
