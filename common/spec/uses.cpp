#include "common/spec/uses.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "common/spec/keys.h"

namespace hone::spec {
namespace {

constexpr int kMostAnswers = 128;
constexpr int kMostLogProbs = 20;

void check_generation(const v1::Job& job, Problems& problems, std::vector<std::string>& notices) {
  const v1::Generation& generation = job.generation();
  if (generation.rows().empty() != job.spec().has_test_file())
    problems.add("{}", generation.rows().empty() ? "there is nothing to answer: give a prompt"
                                                 : "give prompts or a test_file, not both");
  check_sampling(generation, problems);
  if (generation.temperature() == 0 && generation.n() > 1)
    problems.add("the n answers would be equal: give a temperature above 0");
  if (generation.temperature() == 0 &&
      (generation.top_k() > 0 || generation.has_top_p() || generation.min_p() > 0)) {
    notices.emplace_back("min_p, top_k and top_p have no effect: the temperature is 0");
  }
  if (generation.temperature() > 0 && job.spec().num_beams() > 1)
    problems.add("a beam search does not sample: give num_beams or temperature");
}

void resolve_conversion(v1::Conversion& conversion, Problems& problems) {
  static const std::map<std::string, std::string> kTypes = {
      {"f32", "f32"},   {"fp32", "f32"},     {"float32", "f32"}, {"f16", "f16"},
      {"fp16", "f16"},  {"float16", "f16"},  {"bf16", "bf16"},   {"bfloat16", "bf16"},
      {"q8_0", "q8_0"}, {"q4_k_m", "q4_k_m"}};
  const std::string& format = conversion.format();
  const bool is_gguf = format == "gguf" || format == "gguf_adapter" || format == "ollama";
  if (!is_gguf && format != "merged")
    problems.add("the format must be merged, gguf, gguf_adapter or ollama; got '{}'", format);
  if (conversion.type().empty()) return conversion.set_type(is_gguf ? "f16" : "");
  const auto type = kTypes.find(absl::AsciiStrToLower(conversion.type()));
  if (type == kTypes.end() ||
      (type->second.starts_with('q') && (!is_gguf || format == "gguf_adapter")))
    return problems.add(
        "the type must be f32, f16, bf16 or, for a whole model as GGUF, q8_0 or q4_k_m; got '{}'",
        conversion.type());
  conversion.set_type(type->second);
}

}  // namespace

void check_sampling(const v1::Generation& generation, Problems& problems) {
  if (generation.has_max_new_tokens() && generation.max_new_tokens() < 1) {
    problems.add("max_new_tokens must be at least 1");
  }
  if (!std::isfinite(generation.temperature()) || generation.temperature() < 0) {
    problems.add("temperature must be at least 0");
  }
  if (generation.top_k() < 0) problems.add("top_k must be at least 0");
  if (generation.has_top_p() && !(generation.top_p() > 0 && generation.top_p() <= 1)) {
    problems.add("top_p must be above 0 and at most 1");
  }
  if (!(generation.min_p() >= 0 && generation.min_p() <= 1))
    problems.add("min_p must be from 0 to 1");
  if (generation.has_repetition_penalty() &&
      !(generation.repetition_penalty() >= 1e-3 && generation.repetition_penalty() <= 1e3))
    problems.add("repetition_penalty must be from 0.001 to 1000");
  if (generation.has_n() && (generation.n() < 1 || generation.n() > kMostAnswers))
    problems.add("n must be from 1 to {}", kMostAnswers);
  if (generation.logprobs() < 0 || generation.logprobs() > kMostLogProbs)
    problems.add("logprobs must be from 0 to {}", kMostLogProbs);
}

void resolve_use(v1::Job& job, Problems& problems, std::vector<std::string>& notices) {
  const bool exports = job.kind() == v1::Job::EXPORT;
  if (exports) {
    resolve_conversion(*job.mutable_conversion(), problems);
  } else if (job.kind() == v1::Job::GENERATE) {
    check_generation(job, problems, notices);
  } else if (job.kind() != v1::Job::CHAT) {
    problems.add("the job's kind is unknown");
  }
  const std::vector<std::string> allowed = keys_of(job.kind());
  std::vector<const Field*> set_fields;
  v1::JobSpec::GetReflection()->ListFields(job.spec(), &set_fields);
  for (const Field* field : set_fields) {
    const bool is_for_file = job.spec().has_test_file() && job.kind() == v1::Job::GENERATE &&
                             std::ranges::count(keys_of_file(), field->name()) > 0;
    if (is_for_file || std::ranges::count(allowed, field->name()) > 0) continue;
    problems.add("{} does not apply to {}", field->name(), exports ? "an export" : "generation");
  }
}

std::vector<std::string> keys_of(v1::Job::Kind kind) {
  std::vector<std::string> keys = {"model_name_or_path",
                                   "model_revision",
                                   "hub_token",
                                   "trust_remote_code",
                                   "adapter_name_or_path",
                                   "load_in_4bit",
                                   "load_in_8bit",
                                   "use_bnb_nested_quant",
                                   "backend",
                                   "chat_template",
                                   "eos_token",
                                   "run_name",
                                   "log_level",
                                   "priority",
                                   "worker_labels",
                                   "vision_tower_aux_list"};
  if (kind == v1::Job::EXPORT) return keys;
  keys.insert(keys.end(), {"dtype", "tf32", "kernels", "full_determinism", "max_tokens_per_pass",
                           "max_length", "chat_template_kwargs", "min_pixels", "max_pixels",
                           "max_soft_tokens", "image_longest_edge", "do_image_splitting"});
  if (kind == v1::Job::CHAT) return keys;
  keys.insert(keys.end(),
              {"seed", "num_beams", "source_lang", "target_lang", "source_prefix",
               "max_source_length", "forced_bos_token", "image_folder", "image_aspect_ratio"});
  return keys;
}

std::vector<std::string> keys_of_file() {
  return {"test_file",         "max_predict_samples",   "encoding",       "rename_columns",
          "rename_roles",      "dataset_text_field",    "text_column",    "summary_column",
          "text_column_names", "text_column_delimiter", "overwrite_cache"};
}

const std::string& source_job(const v1::Job& job) {
  return job.has_conversion() ? job.conversion().source_job() : job.generation().source_job();
}

}  // namespace hone::spec
