#include "data/prepare/prepare.h"

#include <algorithm>

#include "arch/families/families.h"
#include "arch/modules.h"
#include "arch/plan/planner.h"
#include "common/base/proto_json.h"
#include "common/base/text.h"
#include "common/formats/model_folder.h"
#include "common/spec/adapters.h"
#include "common/spec/images.h"
#include "common/spec/resolve.h"
#include "common/spec/uses.h"
#include "data/chat/text_files.h"
#include "data/generation/decoding.h"
#include "data/prepare/cambrian_description.h"
#include "data/prepare/forecast.h"
#include "data/prepare/frozen_models.h"
#include "data/prepare/job_model.h"
#include "data/prepare/model_keys.h"
#include "data/prepare/new_llava.h"
#include "data/prepare/new_tokens.h"
#include "data/prepare/pinned_inputs.h"
#include "data/prepare/steps.h"
#include "data/prepare/stored_model.h"
#include "data/prepare/token_cache.h"
#include "data/prepare/tokenisation.h"
#include "data/tokenizers/any_tokenizer.h"

namespace hone::data {
namespace {

constexpr std::int64_t kDay = 86'400;
constexpr std::int64_t kChatPass = 256;

class Preparation {
 public:
  Preparation(const Task& task, Reporter& reporter, const Fetch& fetch)
      : task_(task),
        spec_(task.job().spec()),
        reporter_(reporter),
        fetch_(fetch),
        model_folder_(model_description(task)),
        model_(read_job_model(task)),
        text_folder_(text_folder_of(task)) {}

  v1::Summary run() {
    check_method(task_.job(), model_);
    check_keys_against_model(spec_, model_, reporter_);
    check_remote_code();
    lora_ = read_lora();
    if (lora_) lora_->check_modules(model_);
    const v1::Job::Kind kind = task_.job().kind();
    if (model_.vision)
      images_.emplace(*model_.vision, image_settings(), find_input(task_, spec::kImagesKey));
    std::vector<std::int32_t> end_tokens;
    // The rows decide whether it needs towers that are optional.
    const bool awaits_rows = model_.has_optional_towers;
    if (!awaits_rows) check_models_beside();
    if (kind != v1::Job::EXPORT)
      end_tokens = spec::data_parts(spec_).empty() ? write_prompts() : write_examples();
    // A chat's prompts are not known yet, and are read in pieces.
    if (kind == v1::Job::CHAT) summary_.set_longest_example(std::min(kChatPass, max_length()));
    if (model_.seq2seq && kind == v1::Job::GENERATE)
      summary_.set_longest_source(summary_.longest_example());
    if (spec::samples_answers(spec_))
      summary_.set_longest_example(
          std::min(summary_.longest_example() + spec_.max_completion_length(), max_length()));
    if (kind == v1::Job::EXPORT && spec_.has_eos_token())
      end_tokens = {*make_encoder().chosen_end_token()};
    problems_.refuse_if_any();
    settle_towers();
    if (awaits_rows) check_models_beside();
    write_text(model_.gives_scores ? std::vector<std::int32_t>() : end_tokens);
    if (spec::learns_scores(spec_)) {
      settle_head(task_, read_report(task_.output_dir()), text_files_path(task_.output_dir()));
      model_ = read_job_model(task_);
    }
    if ((spec::only_answers(task_.job()) && !model_.gives_scores) || spec_.predict_with_generate())
      read_decoding(text_files_path(task_.output_dir()), model_, task_.job());
    if (spec::validates(spec_)) summary_.set_best_metric(spec::best_metric(spec_).name);
    // A job that goes on with an adapter may have taken its rounding from that, which its keys
    // hide.
    summary_.set_shares_base(lora_ && lora_->can_share(model_) && !adapts_towers_ &&
                             !spec::adds_tokens(spec_) &&
                             !(spec_.has_adapter_name_or_path() && spec::quantises(spec_)));
    summary_.set_parameter_count(arch::parameter_count(model_));
    if (kind != v1::Job::EXPORT) {
      arch::summarise_memory(model_, spec_, lora_, summary_);
      if (model_.vision && spec::trains(spec_)) check_image_parts(spec_, model_, lora_, reporter_);
    }
    Task planned = task_;
    planned.mutable_job()->mutable_summary()->MergeFrom(summary_);
    check_checkpoint(planned);
    check_weights(task_, model_, lora_);
    if (!spec::only_uses_model(task_.job())) {
      for (const std::string& note : notes_on(planned)) reporter_.info("{}", note);
    }
    return summary_;
  }

 private:
  std::optional<arch::LoraConfig> read_lora() const {
    return arch::LoraConfig::of_job(spec_, model_, find_input(task_, spec::kAdapterKey));
  }

  // A model whose towers are not all there can still chat in text.
  bool can_be_sent_images() const try {
    if (task_.job().kind() != v1::Job::CHAT || image_settings().empty()) return false;
    check_weights(task_, model_, lora_);
    return !lora_ || has_terms_for_towers(task_, model_, *lora_);
  } catch (const Error&) {
    return false;
  }

  void settle_towers() {
    pack_.finish();
    if (spec_.has_image_folder() && images_ && !images_->has_read_a_path())
      reporter_.warn("image_folder has no effect: no row gives the path of an image");
    if (model_.find(arch::Role::kAggregator) && spec::trains(spec_)) note_image_position(task_);
    if (model_.has_optional_towers && pack_.is_empty() && !can_be_sent_images()) {
      if (const auto keys = spec::image_keys_in(spec_); !keys.empty())
        reporter_.warn(
            "no row has an image, so the tower stays as it is, and these have no effect: {}",
            fmt::join(keys, ", "));
      // A chat runs the towers, and gives a guest's terms only to the text.
      adapts_towers_ =
          lora_ && task_.inputs().contains(spec::kAdapterKey) && !lora_->can_share(model_);
      set_runs_towers(task_, false);
      model_ = read_job_model(task_);
      lora_ = read_lora();
      if (lora_) lora_->check_modules(model_);
    }
  }

  void check_models_beside() {
    if (model_.vision) check_cutting_of_images(spec_);
    check_frozen_models(task_, model_, lora_, summary_);
  }

  void check_remote_code() const {
    if (!spec_.trust_remote_code()) return;
    for (const char* file : {"config.json", "tokenizer_config.json"}) {
      if (!read_optional_json(model_folder_ / file).contains("auto_map")) continue;
      refuse(
          "trust_remote_code asks for the code that the auto_map of {} names, and Hone runs none; "
          "without the key, the model is read as transformers' own {}",
          file, model_.model_type);
    }
    reporter_.warn("trust_remote_code has no effect: no code from a model's repository ever runs");
  }

  // The trainer checks it again, with the weights, and is the one to warn.
  void check_checkpoint(const Task& planned) const {
    const auto folder = find_input(task_, spec::kResumeKey);
    if (!folder || !spec::trains(spec_) || task_.job().attempt() > 0) return;
    check_pins(planned, task_.output_dir(), pin_inputs(planned, task_.output_dir(), model_, lora_),
               read_resume_state(*folder));
  }

  Json image_settings() const {
    const Json own = read_image_settings(text_folder_);
    return with_image_keys(own.empty() ? read_image_settings(model_folder_) : own, spec_,
                           *model_.vision);
  }

  std::int64_t max_length() const {
    if (model_.seq2seq) return PairLimits(model_, spec_).whole();
    if (spec_.has_max_length()) return spec_.max_length();
    return std::min(model_.context, spec::usual_max_length(spec_));
  }

  // A template that asks for the time sees the start of the day, so that its tokens can be cached.
  std::int64_t today() const { return task_.job().create_time().seconds() / kDay * kDay; }

  std::vector<std::int32_t> stops_of_base() const {
    return spec::uses_lora(spec_) && spec::trains(spec_) ? read_stop_tokens(model_folder_)
                                                         : std::vector<std::int32_t>();
  }

  Reading reading() const {
    if (spec::only_answers(task_.job()))
      return model_.gives_scores ? Reading::kToScore : Reading::kPrompt;
    return spec::reads_prompts(spec_) ? Reading::kPrompt : Reading::kExample;
  }

  RowTokenizer make_encoder() const {
    // A method's usual limit leaves no room for images.
    const bool is_unlimited = !spec_.has_max_length() && !spec_.packing() &&
                              !spec_.eval_packing() && task_.job().summary().defaults_edition() > 0;
    return {text_folder_,
            model_,
            spec_,
            {today(), max_length(), stops_of_base(), reading(), images_ ? &*images_ : nullptr,
             is_unlimited ? std::optional(model_.context) : std::nullopt}};
  }

  // All that the encoder takes from the model, and whether it also asks for the time.
  std::pair<std::string, bool> describe_encoder() const {
    const auto asks_for_time = [](const std::string& text) {
      return text.find("strftime_now") != std::string::npos;
    };
    std::string description =
        fmt::format("{} {} {} {}", max_length(), sha256(read_file(model_folder_ / "config.json")),
                    model_.vocab_size(), fmt::join(stops_of_base(), ","));
    if (model_.gives_scores)
      description += fmt::format(" {} {}", model_.score_head->is_in_files,
                                 model_.score_head->settings().dump());
    if (reading() != Reading::kExample)
      description +=
          fmt::format(" unlabelled {} {}", spec_.has_reward_model_name_or_path(), spec_.graders());
    bool is_dated = asks_for_time(spec_.chat_template());
    for (const std::string& name : text_file_names(text_folder_)) {
      if (!fs::exists(text_folder_ / name)) continue;
      const std::string content = read_file(text_folder_ / name);
      description += fmt::format(" {} {}", name, sha256(content));
      is_dated |= asks_for_time(content);
    }
    return {description, is_dated};
  }

  void place_images(EncodedRow& prompt) {
    pack_images(prompt, pack_);
    double tiles = 0;
    for (const RowImage& image : prompt.images)
      tiles += static_cast<double>(image.layout.nominal_tiles());
    const double tokens = std::max<double>(prompt.examples.front().ids.size(), 1);
    summary_.set_tiles_per_token(std::max(summary_.tiles_per_token(), tiles / tokens));
  }

  std::vector<std::int32_t> write_prompts() {
    const RowTokenizer encoder = make_encoder();
    TokenWriter writer(tokens_path(task_.output_dir(), kPrompts));
    std::vector<std::int32_t> end_tokens;
    for (std::int64_t number = 1; const std::string& text : task_.job().generation().rows()) {
      try {
        const Json typed = parse_object(text, "");
        EncodedRow row = encoder.encode(encoder.form().read_one(typed.get_ref<const TypedRow&>()));
        place_images(row);
        if (!images_ && (typed.contains("image") || typed.contains("images")))
          refuse("this model reads only text, not images");
        const TokenizedRow& prompt = row.examples.front();
        check_room(prompt, Reading::kPrompt, max_length());
        summary_.set_longest_example(std::max(summary_.longest_example(), std::ssize(prompt.ids)));
        if (row.source_is_cut)
          reporter_.warn("prompt {} is cut to its first {} tokens", number, prompt.ids.size());
        writer.add(number, prompt);
        if (row.end_token) end_tokens = {*row.end_token};
        if (row.call_end_token) call_end_tokens_ = {*row.call_end_token};
      } catch (const Error& error) {
        if (error.code() != Code::kInvalidArgument) throw;
        problems_.add("prompt {}: {}", number, error.what());
      }
      ++number;
    }
    writer.finish();
    if (spec_.has_chat_template_kwargs() && end_tokens.empty() && task_.job().has_generation())
      reporter_.warn("{}", kIdleTemplateKeys);
    if (const auto chosen = encoder.chosen_end_token()) end_tokens.push_back(*chosen);
    return end_tokens;
  }

  std::vector<std::int32_t> write_examples() {
    const auto [encoder, is_dated] = describe_encoder();
    const std::string source = hash_of_source(task_, encoder);
    const TokenCache cache(task_, is_dated ? fmt::format("{} {}", source, today()) : source);
    const std::optional<DataReport> cached = cache.fetch();
    DataReport report = cached ? *cached
                               : tokenise_rows(task_, make_encoder(), pack_, model_.score_head,
                                               max_length(), fetch_);
    report.set_source_sha256(source);
    write_message(report_path(task_.output_dir()), report);
    judge_faults(report);
    for (const DataReport::Part& part : report.parts()) judge(part);
    check_best_metric(spec_, report, problems_);
    problems_.refuse_if_any();
    if (cached) reporter_.info("the tokens come from the cache");
    for (const std::string& warning : warnings_of(report)) reporter_.warn("{}", warning);
    // It would have to hold a second copy of the images.
    if (!cached && !(images_ && images_->was_asked())) cache.store(report);
    call_end_tokens_.assign(report.call_end_tokens().begin(), report.call_end_tokens().end());
    return {report.end_tokens().begin(), report.end_tokens().end()};
  }

  // An error has room for the first few, and the log for all.
  void judge_faults(const DataReport& report) {
    const std::vector<std::string> lines = describe_bad_rows(report);
    const bool skips = spec_.skip_invalid_rows();
    if (skips || lines.size() > Problems::kMostShown) {
      constexpr std::size_t kLinesAtOnce = 50;
      std::string heading = fmt::format("{} {}", counted(report.bad_row_count(), "bad row"),
                                        skips ? "skipped" : "found, beside those of the error");
      for (std::size_t first = skips ? 0 : Problems::kMostShown; first < lines.size();
           first += kLinesAtOnce) {
        reporter_.warn(
            "{}:\n  {}", std::exchange(heading, "more bad rows"),
            fmt::join(std::span(lines).subspan(first, std::min(kLinesAtOnce, lines.size() - first)),
                      "\n  "));
      }
    }
    for (const std::string& fault : report.bad_files()) problems_.add("{}", fault);
    if (skips || lines.empty()) return problems_.refuse_if_any();
    for (const std::string& line : lines) problems_.add("{}", line);
    problems_.refuse_if_any(fmt::format(
        "Correct the {}{}.",
        report.bad_row_count() == 1 ? "bad row" : counted(report.bad_row_count(), "bad row"),
        !spec::only_uses_model(task_.job()) ? ", or set skip_invalid_rows to train on the rest"
                                            : ""));
  }

  void judge(const DataReport::Part& part) {
    if (part.rows() == 0) return problems_.add("{}: there are no rows", part.name());
    if (part.examples() == 0 && model_.gives_scores)
      return problems_.add("{}: every pair is longer than {} tokens (max_length)", part.name(),
                           max_length());
    if (part.examples() == 0) {
      return problems_.add("{}: no row has a token to learn within its first {} (max_length)",
                           part.name(), max_length());
    }
    reporter_.info(
        "{}: {} of {}; {}, {}{}; the longest has {}", part.name(), counted(part.rows(), "row"),
        describe_shapes(part), counted(part.examples(), "example"), counted(part.tokens(), "token"),
        part.learnt_tokens() == 0 ? "" : fmt::format(", {} of them learnt", part.learnt_tokens()),
        part.longest_example());
    if (!part.shares().empty())
      reporter_.info("{}: {}", part.name(), without_controls(describe_shares(part)));
    if (!part.labels().empty())
      reporter_.info("{}: the labels are {}", part.name(), describe_labels(part));
    if (!part.unused_fields().empty())
      reporter_.info("{}: these fields are ignored: {}", part.name(),
                     without_controls(fmt::to_string(fmt::join(part.unused_fields(), ", "))));
    if (part.images() > 0)
      reporter_.info("{}: {} of those tokens are of {}", part.name(), part.image_tokens(),
                     counted(part.images(), "image"));
    if (part.split().count() > 0) {
      reporter_.info("{}: {} became several examples, as the template rewrites earlier turns",
                     part.name(), counted(part.split().count(), "row"));
    }
    summary_.set_longest_example(std::max(summary_.longest_example(), part.longest_example()));
    summary_.set_longest_source(std::max(summary_.longest_source(), part.longest_source()));
    summary_.set_longest_target(std::max(summary_.longest_target(), part.longest_target()));
    summary_.set_tiles_per_token(std::max(summary_.tiles_per_token(), part.tiles_per_token()));
    if (part.key() != spec::kTrainKey) return;
    if (spec::method_of(spec_) == spec::Method::kKto) check_balance(spec_, part, reporter_);
    if (spec_.freeze_language_model() && part.images() == 0)
      problems_.add("freeze_language_model leaves nothing to train: no row has an image");
    if ((spec_.has_mm_projector_lr() || spec_.has_vision_tower_lr()) && part.images() == 0)
      reporter_.warn("mm_projector_lr and vision_tower_lr have no effect: no row has an image");
    problems_.collect([&] { plan_steps(task_, part.examples(), reporter_, summary_); });
  }

  bool takes_tokenizer_as_stored() const {
    return model_.vision && !model_.has_optional_towers && model_.tokenizer.has_processor;
  }

  // A result's processor gives its model what training gave it.
  void write_processor(const fs::path& folder) const {
    const Json settings = image_settings();
    if (settings != read_image_settings(folder) ||
        (spec_.has_image_aspect_ratio() && !settings.empty()))
      write_image_settings(folder, settings);
    if (!has_tokenizer(folder) || !model_.tokenizer.has_processor) return;
    // Beside an adapter, no config.json tells transformers to take it as it is stored.
    if (takes_tokenizer_as_stored())
      edit_json(folder / "tokenizer_config.json", {{"tokenizer_class", "PreTrainedTokenizerFast"}});
    if (pack_.is_empty() && model_.has_optional_towers) return;
    const std::string mark = make_encoder().image_mark();
    auto templates = read_tokenizer(folder, model_.tokenizer).chat_templates;
    for (auto& [name, source] : templates) source = taking_image_parts(source, mark);
    if (!templates.empty()) set_templates(folder, templates);
  }

  void write_text(const std::vector<std::int32_t>& end_tokens) {
    const fs::path folder = text_files_path(task_.output_dir());
    const bool new_stop = write_text_files(text_folder_, model_folder_, spec_, end_tokens, folder);
    if (model_.vision) write_processor(folder);
    if (!takes_tokenizer_as_stored() && !model_.seq2seq && !spec::only_answers(task_.job()))
      settle_tokenizer(folder, model_.tokenizer);
    // Programs that serve a model stop at its tokenizer's end token.
    const bool is_new_end =
        new_stop && spec::trains(spec_) &&
        (spec_.has_eos_token() ||
         end_at_turns(folder, model_.tokenizer, read_stop_tokens(folder).back()));
    add_stop_tokens(folder, call_end_tokens_);
    if (model_.gives_scores) fs::remove(folder / "generation_config.json");
    if (model_.seq2seq && task_.job().kind() != v1::Job::EXPORT)
      PairFormat(text_folder_, model_, spec_).note_languages(folder);
    if (spec_.predict_with_generate() && !AnyTokenizer::can_spell(text_folder_))
      reporter_.warn("the model has no tokenizer, so answers are scored as their token ids");
    if (is_new_end && lora_ && !spec_.has_adapter_name_or_path()) teach_to_stop(end_tokens);
  }

  // With its embeddings and its head frozen, a model cannot learn a token that it has never seen.
  void teach_to_stop(std::vector<std::int32_t> end_tokens) {
    const bool is_taught = std::ranges::count(spec_.modules_to_save(), "lm_head") > 0 ||
                           std::ranges::all_of(end_tokens, [&](std::int32_t id) {
                             return std::ranges::count(model_.new_tokens.to_learn, id) > 0;
                           });
    const bool is_left_to_hone =
        spec_.trainable_token_indices().empty() && task_.job().summary().defaults_edition() > 0;
    if (is_left_to_hone && !lora_->obstacle_to_token_rows(model_)) {
      std::ranges::copy(call_end_tokens_, std::back_inserter(end_tokens));
      learn_template_tokens(task_, model_, end_tokens, reporter_);
      model_ = read_job_model(task_);
      lora_ = read_lora();
    } else if (!is_taught) {
      reporter_.warn(
          "answers end with a token that this model does not stop at, and its embeddings are "
          "frozen; if it was never trained, add lm_head and the embeddings to modules_to_save");
    }
  }

  const Task& task_;
  const v1::JobSpec& spec_;
  Reporter& reporter_;
  const Fetch& fetch_;
  fs::path model_folder_;
  arch::Architecture model_;
  std::optional<arch::LoraConfig> lora_;
  fs::path text_folder_;
  std::optional<ImageLoader> images_;
  ImagePackWriter pack_{images_path(task_.output_dir())};
  bool adapts_towers_ = false;
  std::vector<std::int32_t> call_end_tokens_;
  Problems problems_;
  v1::Summary summary_;
};

// A job goes on under the defaults that it began with.
std::int32_t defaults_edition_of(const Task& task) {
  constexpr std::int32_t kLatest = 1;
  if (task.job().attempt() > 0) return task.job().summary().defaults_edition();
  const auto checkpoint = find_input(task, spec::kResumeKey);
  return checkpoint && spec::trains(task.job().spec())
             ? read_resume_state(*checkpoint).defaults_edition()
             : kLatest;
}

}  // namespace

v1::Summary prepare(Task task, Reporter& reporter, const Fetch& fetch) {
  for (Task::DataFile& file : *task.mutable_data_files()) {
    if (!file.on_demand()) file.set_sha256(sha256_of_file(file.path()));
  }
  if (const auto tower = find_input(task, spec::kTowerKey))
    describe_new_llava(task.inputs().at(spec::kModelKey), *tower, made_description(task));
  if (is_cambrian(task)) describe_cambrian(task, reporter);
  const std::int32_t edition = defaults_edition_of(task);
  task.mutable_job()->mutable_summary()->set_defaults_edition(edition);
  settle_new_tokens(task, reporter);
  if (arch::read_architecture(model_description(task)).has_optional_towers)
    set_runs_towers(task, true);
  v1::Summary summary = Preparation(task, reporter, fetch).run();
  summary.set_defaults_edition(edition);
  return summary;
}

}  // namespace hone::data
