#include "worker/train/train_loop.h"

#include <cmath>

#include "arch/trained.h"
#include "common/base/text.h"
#include "common/spec/resolve.h"
#include "data/prepare/frozen_models.h"
#include "data/prepare/report.h"
#include "worker/engine/layout_chooser.h"
#include "worker/ops/random.h"
#include "worker/train/checkpoint/saver.h"
#include "worker/train/evaluation.h"
#include "worker/train/passes.h"
#include "worker/train/reference_scores.h"
#include "worker/train/report/model_card.h"
#include "worker/train/report/profiler.h"
#include "worker/train/report/step_monitor.h"
#include "worker/train/step_feed.h"
#include "worker/train/strategies.h"

namespace hone::train {
namespace {

// What training and evaluation share.
struct Context {
  const Task& task;
  Reporter& reporter;
  KeptWeights& kept;
  const v1::Job& job = task.job();
  const v1::JobSpec& spec = job.spec();
  Device own_device = configure_device(task);
  parallel::Ranks ranks = parallel::meet(task, reporter);
  Device device = agree_on(own_device, ranks);
  LoadedModel model{task, device, ranks, kept, reporter};
  LayoutChooser layouts{task, model, device, reporter};
  data::DataReport rows = data::read_report(task.prepared_dir());
  Reference reference{model.engine(), keeps_reference(spec, model)};
  std::unique_ptr<FrozenModel> teacher =
      FrozenModel::load(data::teacher_task(task), device, ranks, reporter);
  std::unique_ptr<Objective> objective =
      make_objective(spec, reference, teacher ? &teacher->engine() : nullptr, rows.max_length());
  std::unique_ptr<Rollouts> rollouts =
      spec::samples_answers(spec)
          ? std::make_unique<Rollouts>(task, model, device, layouts, reporter)
          : nullptr;
  Evaluator evaluator{task, model.engine(), *objective, rollouts.get(), layouts, reporter};
  History history{job, reporter};

  // A later rank hands in only its shards, and not what else it leaves in the output folder.
  fs::path weights_folder() const {
    return ranks.rank() == 0 ? fs::path(task.output_dir())
                             : fs::path(task.scratch_dir()) / "result";
  }

  void write_results(const std::string& name, const Json& results) const {
    write_json(fs::path(task.output_dir()) / (name + "_results.json"), results);
  }
};

class TrainLoop {
 public:
  explicit TrainLoop(Context& context)
      : context_(context),
        spec_(context.spec),
        plan_(context.job.summary()),
        memory_(spec_.skip_memory_metrics() ? std::nullopt
                                            : std::optional<MemoryMetrics>(context.device.id)),
        feed_(context.task, context.rollouts.get()),
        updater_(context.model.network().parameters(), spec_, plan_.total_steps()),
        checkpoints_(context.task, context.model, updater_),
        state_(checkpoints_.initial_state()),
        monitor_(state_, context.history, context.reporter, context.model.network(),
                 *context.objective, data::find_part(context.rows, spec::kTrainKey)),
        saver_(context.task, context.ranks, checkpoints_, context.history, context.reporter),
        meter_(context.model, context.task.device()),
        profiler_(context.task, context.device, context.reporter) {}

  // Returns the last step.
  std::int64_t run() {
    announce();
    if (const auto folder = find_input(context_.task, spec::kResumeKey)) {
      state_ = checkpoints_.restore(*folder, context_.reporter);
      context_.history.restore(*folder);
      saved_step_ = state_.step();
      context_.reporter.info("going on from the checkpoint of step {}", state_.step());
    }
    const double earlier_seconds = state_.whole().seconds();
    const Stopwatch watch;
    try {
      take_steps();
    } catch (const LacksScorer&) {
      save_for_scorer();
      saver_.wait();
      throw;
    }
    monitor_.catch_up();
    profiler_.finish();
    context_.reporter.step_finished(state_.step());
    // The last evaluations come after the result has taken the place of the training's state.
    if (spec::needs_scorer(spec_) && spec::data_parts(spec_).size() > 1) save_for_scorer();
    saver_.wait();
    finish(earlier_seconds + watch.seconds());
    return state_.step();
  }

  // Of the weights that the model now has; empty unless they have been evaluated.
  Metrics evaluation() const { return {state_.evaluation().begin(), state_.evaluation().end()}; }

 private:
  void announce() const {
    const models::Parameters& parameters = context_.model.network().parameters();
    const Device& device = context_.device;
    context_.reporter.info("Running training: {} of {}, {} of {} parameters",
                           counted(plan_.total_steps(), "step"),
                           counted(plan_.examples_per_step(), "example"), parameters.count(true),
                           parameters.count(true) + parameters.count(false));
    context_.reporter.info("{} on {}, {}", parameters.plan().dtype_name(), device.id.str(),
                           context_.layouts.describe_layout());
    const models::ShardConfig& shard_config = parameters.shard_config();
    if (shard_config.ranks == 1 && !shard_config.offloads) return;
    context_.reporter.info(
        "{} at ZeRO stage {}{}; this one holds {} of weights, gradients and optimizer state",
        counted(shard_config.ranks, "rank"), shard_config.stage,
        shard_config.offloads ? ", with the optimizer on the host" : "",
        format_bytes(held_memory_bytes(device.id)));
  }

  void prefetch_images(std::int64_t step) {
    if (const Examples ahead = plan_.tiles_per_token() > 0 ? feed_.look_ahead(step) : Examples();
        !ahead.empty())
      prefetch(context_.model.engine(), data::unpack(ahead), context_.layouts.layout());
  }

  void note_answers_before() {
    const v1::Event::Comparison before = context_.evaluator.held_out().answer_first_prompts();
    state_.clear_answers_before();
    for (const v1::Event::Comparison::Row& row : before.rows())
      state_.add_answers_before(row.after());
  }

  void compare_answers() const {
    v1::Event event;
    auto& rows =
        *(*event.mutable_comparison() = context_.evaluator.held_out().answer_first_prompts())
             .mutable_rows();
    for (int at = 0; at < rows.size() && rows.size() == state_.answers_before_size(); ++at)
      rows[at].set_before(state_.answers_before(at));
    if (!rows.empty()) context_.reporter.event(event);
  }

  void take_steps() {
    if (state_.step() == 0 && spec_.eval_on_start()) evaluate();
    if (state_.step() == 0) note_answers_before();
    if (state_.evaluation_is_due())
      pause_after(due_after(state_.step(), context_.job), /*own_time_is_up=*/false);
    monitor_.restart_clock();
    prefetch_images(state_.step() + 1);
    for (std::int64_t step = state_.step() + 1;
         step <= plan_.total_steps() && !state_.stopped_early(); ++step)
      take_step(step);
  }

  StepMonitor::Result learn_from(Examples examples, std::int64_t step) {
    const Engine& engine = context_.model.engine();
    prefetch_images(step + 1);
    if (updater_.begin_step()) engine.sharding.spread_weights();
    std::optional<std::uint64_t> step_key;
    if (spec::applies_dropout(spec_)) step_key = ops::derive(ops::derive(0, spec_.seed()), step);
    StepLoss loss;
    context_.layouts.run_step(step, examples, [&](const arch::Layout& layout) {
      loss = forward_backward(engine, *context_.objective, examples, layout, updater_.loss_scale(),
                              step_key, arch::balancing_weight(engine.model.architecture(), spec_));
      return loss.total;
    });
    Tensor result =
        updater_.step(loss.total, engine.sharding.sum_of_squares(), roles_run_by(examples));
    engine.sharding.spread_weights();
    return {loss.balancing.defined() ? at::cat({result, loss.balancing.view(1)}) : result,
            loss.figures};
  }

  void take_step(std::int64_t step) {
    profiler_.before_step(step);
    const auto [packed, written] = feed_.examples_of(step);
    if (written) monitor_.add_answers(step, *written);
    const std::vector<data::Example> examples = data::unpack(packed);
    const StepMonitor::Result result = learn_from(examples, step);
    const Due due = due_after(step, context_.job);
    monitor_.add(step, packed, meter_.of(examples, context_.layouts.layout()), result, due.log);
    state_.clear_evaluation();
    // What the clock or a worker asks for, all ranks do at one step.
    const parallel::Group& all = context_.ranks.host;
    const bool own_time_is_up = saver_.is_due_by_time();
    const bool is_asked =
        all.any(own_time_is_up || context_.reporter.must_yield() || profiler_.has_enough());
    if (due.evaluate || due.save || is_asked) pause_after(due, own_time_is_up);
  }

  // A checkpoint follows its step's evaluation, so that a resume has only whole steps to do.
  void pause_after(const Due& due, bool own_time_is_up) {
    const parallel::Group& all = context_.ranks.host;
    const bool due_by_time = all.any(own_time_is_up);
    monitor_.catch_up();
    profiler_.finish();
    state_.set_evaluation_is_due(due.evaluate);
    const bool is_best = due.evaluate && judge(evaluate());
    state_.set_evaluation_is_due(false);
    const bool scheduled = due.save || (is_best && spec_.save_strategy() != "no");
    const bool yields = all.any(context_.reporter.must_yield());
    if (monitor_.is_failing()) {
      if (scheduled)
        context_.reporter.warn_at(state_.step(), "no checkpoint at step {}, which was not finite",
                                  state_.step());
    } else if (scheduled || due_by_time || yields) {
      save(scheduled, due_by_time || yields);
      if (yields) leave();
    }
    monitor_.restart_clock();
  }

  void save(bool scheduled, bool must_resume) {
    *state_.mutable_arithmetic() = context_.layouts.settings();
    saver_.save(state_, flops(), scheduled, must_resume);
    if (must_resume || !spec_.save_only_model()) saved_step_ = state_.step();
    if (scheduled) scheduled_step_ = state_.step();
  }

  // So that no step is lost if the scorer has gone, or goes now.
  void save_for_scorer() {
    monitor_.catch_up();
    if (state_.step() > saved_step_ && !monitor_.is_failing())
      save(/*scheduled=*/scheduled_step_ == state_.step(), /*must_resume=*/true);
  }

  [[noreturn]] void leave() {
    saver_.wait();
    throw Yielded();
  }

  double evaluate() {
    const Metrics metrics = context_.evaluator.validate(state_.step());
    state_.mutable_evaluation()->insert(metrics.begin(), metrics.end());
    context_.history.add_evaluation(state_.step(), metrics);
    const auto best = metrics.find(spec::best_metric(spec_).name);
    if (best == metrics.end())
      refuse("metric_for_best_model: the validation rows give no {}",
             spec::best_metric(spec_).name);
    return best->second;
  }

  // Lets an evaluation steer the job. Returns whether it is the best so far.
  bool judge(double metric) {
    updater_.observe_evaluation(metric);
    const bool is_best = EarlyStopping(spec_, state_).observe(metric);
    if (state_.stopped_early())
      context_.reporter.info_at(state_.step(), "stopping early: no improvement in {} evaluations",
                                state_.evaluations_without_improvement());
    if (is_best && spec_.load_best_model_at_end()) checkpoints_.keep_as_best();
    return is_best;
  }

  void finish(double seconds) {
    monitor_.check_ending(updater_.state().updates());
    if (spec_.load_best_model_at_end() && state_.has_best() &&
        state_.best().step() != state_.step()) {
      checkpoints_.load_best();
      state_.clear_evaluation();
      context_.reporter.info("the result is the model of step {}, the best", state_.best().step());
    }
    const Json results = context_.history.add_summary(state_, seconds, flops(),
                                                      memory_ ? memory_->read() : Json::object());
    context_.reporter.info("trained {} in {:.1f} s; the mean loss was {:.4f}",
                           counted(state_.step(), "step"), seconds,
                           results["train_loss"].get<double>());
    if (const auto& whole = state_.whole(); whole.shared_tokens() > 0)
      context_.reporter.info("shared prefixes saved {} of {} tokens ({:.0f}%)",
                             whole.shared_tokens(), whole.tokens(),
                             100.0 * whole.shared_tokens() / whole.tokens());
    if (const ImageFeed::Counts& images = context_.model.engine().images.counts(); images.all > 0)
      context_.reporter.info("of {}, {} were decoded ahead and {} had their features in the cache",
                             counted(images.all, "image"), images.decoded_ahead, images.cached);
    context_.model.save(context_.ranks.host, context_.weights_folder(),
                        LoadedModel::Purpose::kResult, context_.model.trained_shards());
    context_.history.write(context_.task.output_dir(), state_, flops());
    context_.write_results("train", results);
    compare_answers();
  }

  // Trainer's estimate: six for each token and each parameter outside the embeddings.
  double flops() const {
    std::int64_t parameters = 0;
    for (const models::Parameter& parameter : context_.model.network().parameters().all()) {
      if (!parameter.is_embedding() && !parameter.is_constant()) parameters += parameter.count();
    }
    return 6 * static_cast<double>(state_.whole().tokens()) * static_cast<double>(parameters);
  }

  Context& context_;
  const v1::JobSpec& spec_;
  const v1::Summary& plan_;
  std::optional<MemoryMetrics> memory_;
  StepFeed feed_;
  optim::Updater updater_;
  Checkpoints checkpoints_;
  ResumeState state_;
  StepMonitor monitor_;
  Saver saver_;
  WorkMeter meter_;
  Profiler profiler_;
  // Of the last checkpoint that the job could go on from.
  std::int64_t saved_step_ = 0;
  // Of the last that `save_strategy` asked for.
  std::int64_t scheduled_step_ = 0;
};

}  // namespace

void run_training(const Task& task, Reporter& reporter, KeptWeights& kept) {
  Context context{task, reporter, kept};
  reporter.info("{}", context.model.plan().describe());
  if (context.reference.is_kept())
    foresee_job(task, *context.objective, context.reference, context.layouts, reporter);
  std::int64_t step = 0;
  Metrics evaluation;
  if (spec::trains(context.spec)) {
    TrainLoop training(context);
    step = training.run();
    evaluation = training.evaluation();
  }

  if (spec::validates(context.spec)) {
    if (evaluation.empty()) {
      evaluation = context.evaluator.validate(step);
      context.history.announce_result(step, evaluation);
    }
    evaluation["epoch"] = context.history.epoch_at(step);
    if (spec::method_of(context.spec) == spec::Method::kSft && evaluation.contains("eval_loss"))
      evaluation["perplexity"] = std::exp(evaluation.at("eval_loss"));
    context.write_results("eval", evaluation);
  }
  if (spec::predicts(context.spec)) {
    const Metrics metrics = context.evaluator.measure(spec::data_parts(context.spec).back(), step);
    context.history.announce_result(step, metrics);
    context.write_results("predict", metrics);
    evaluation.insert(metrics.begin(), metrics.end());
  }
  parallel::hand_in_shares(context.ranks.host, context.weights_folder(), reporter);
  if (!spec::trains(context.spec)) return;
  ModelCard{context.job,
            context.rows,
            context.history,
            evaluation,
            context.model.plan().dtype_name(),
            context.model.base_hash()}
      .write(task.output_dir());
}

}  // namespace hone::train
