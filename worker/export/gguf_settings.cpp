#include "worker/export/gguf_settings.h"

#include <cmath>

namespace hone::exports {
namespace {

using arch::Attention;
using arch::GgufRules;

// Null if the block has no such layer.
template <class Kind>
const Kind* op_in(const arch::Block& block) {
  for (const arch::Sublayer& sublayer : block.sublayers) {
    if (const Kind* op = std::get_if<Kind>(&sublayer.op)) return op;
  }
  return nullptr;
}

// The n for which all blocks are marked but every nth; nothing if there is none.
std::optional<std::int64_t> period_of(const std::vector<std::int32_t>& marks) {
  const std::int64_t period = std::ranges::find(marks, 0) - marks.begin() + 1;
  for (std::int64_t index = 0; index < std::ssize(marks); ++index) {
    if ((marks[index] == 0) != ((index + 1) % period == 0)) return std::nullopt;
  }
  return period;
}

class SettingsWriter {
 public:
  SettingsWriter(const arch::Architecture& model, GgufFile& file, Reporter& reporter)
      : model_(model), rules_(*model.gguf), file_(file), reporter_(reporter) {}

  void run() {
    const arch::Stack& decoder = model_.decoder();
    count("vocab_size", model_.vocab_size());
    count("block_count", std::ssize(decoder.blocks));
    count("embedding_length", decoder.width());
    number("attention.layer_norm_rms_epsilon", decoder.final_norm->epsilon);
    if (model_.head.soft_cap > 0) number("final_logit_softcapping", model_.head.soft_cap);
    describe_attention();
    describe_feed_forward();
    if (const auto* net = first<arch::DeltaNet>()) describe_delta_net(*net);
    for (const auto& [key, value] : rules_.settings.items()) describe_own(key, value);
  }

 private:
  std::string full_key(std::string_view key) const {
    return fmt::format("{}.{}", rules_.architecture, key);
  }
  void count(std::string_view key, std::int64_t value) { file_.set_count(full_key(key), value); }
  void number(std::string_view key, double value) { file_.set_number(full_key(key), value); }
  // One number if all blocks have the same.
  void counts(std::string_view key, const std::vector<std::int32_t>& values) {
    if (std::ranges::count(values, values.front()) == std::ssize(values))
      return count(key, values.front());
    file_.set_list(full_key(key), values);
  }

  void require(bool holds, std::string_view condition) const {
    if (!holds) refuse("{}", rules_.refusal(condition));
  }

  template <class Function>
  std::vector<std::int32_t> of_each_block(const Function& function) const {
    std::vector<std::int32_t> values;
    for (const arch::Block& block : model_.decoder().blocks)
      values.push_back(static_cast<std::int32_t>(function(block)));
    return values;
  }

  template <class Kind>
  const Kind* first(const std::function<bool(const Kind&)>& fits = {}) const {
    for (const arch::Block& block : model_.decoder().blocks) {
      const Kind* op = op_in<Kind>(block);
      if (op && (!fits || fits(*op))) return op;
    }
    return nullptr;
  }

  // GGUF states one kind of attention, and another for the layers that slide.
  void describe_attention() {
    const auto* any = first<Attention>();
    require(any, "with attention in some layers");
    const auto* sliding = first<Attention>([](const auto& one) { return one.window > 0; });
    const auto* full = first<Attention>([](const auto& one) { return one.window == 0; });
    const Attention& usual = full ? *full : *any;
    count("attention.head_count", usual.heads);
    counts("attention.head_count_kv", of_each_block([&](const arch::Block& block) {
             const auto* attention = op_in<Attention>(block);
             return (attention ? *attention : usual).kv_heads;
           }));
    if (usual.soft_cap > 0) number("attn_logit_softcapping", usual.soft_cap);
    describe_heads(usual, "");
    if (usual.rope) describe_scaling(*usual.rope);
    arch::for_each_op<Attention>(model_.decoder(), [&](const Attention& one) {
      require(!one.rope || one.rope == (one.window > 0 ? *sliding : usual).rope,
              "with a sliding_window for its sliding layers");
    });

    if (rules_.windows == GgufRules::Windows::kNone) return limit_context(sliding);
    require(sliding, "with a sliding_window in some layers");
    count("context_length", model_.context);
    describe_windows(*sliding);
  }

  void describe_heads(const Attention& attention, const std::string& suffix) {
    count("attention.key_length" + suffix, attention.head_dim);
    count("attention.value_length" + suffix, attention.head_dim);
    if (!attention.rope) return;
    count("rope.dimension_count" + suffix, attention.rope->rotated_width());
    number("rope.freq_base" + suffix, attention.rope->theta);
  }

  // Without a window, llama.cpp is given no more positions than the model's spans.
  void limit_context(const Attention* sliding) {
    const std::int64_t context = std::min(model_.context, sliding ? sliding->window : INT64_MAX);
    count("context_length", context);
    if (context == model_.context) return;
    reporter_.warn(
        "llama.cpp has no sliding window for this family, so the file's context is {} tokens",
        context);
  }

  void describe_windows(const Attention& sliding) {
    require(rules_.scales_sliding_rope || sliding.rope->scaling["rope_type"] == "default",
            "with the rope_type default in its sliding layers");
    describe_heads(sliding, "_swa");
    count("attention.sliding_window", sliding.window);
    const char* key = "attention.sliding_window_pattern";
    const auto slides =
        of_each_block([](const arch::Block& block) { return op_in<Attention>(block)->window > 0; });
    if (rules_.windows == GgufRules::Windows::kAny) return file_.set_list(full_key(key), slides);
    const std::optional<std::int64_t> period = period_of(slides);
    require(period.has_value(), "with layer_types whose full layers come at even steps");
    count(key, *period);
  }

  void describe_scaling(const arch::Rope& rope) {
    const std::string type = rope.scaling["rope_type"];
    const auto has = [&](const std::string& name) {
      return std::ranges::count(rules_.rope_types, name) > 0;
    };
    if (type != "default" && !has(type))
      refuse("llama.cpp does not have the rope_type {} for this family", type);
    if (type == "longrope" || type == "yarn" || rope.query_growth != 0)
      count("rope.scaling.original_context_length",
            static_cast<std::int64_t>(rope.original_context));
    if (rope.query_growth != 0) number("attention.temperature_scale", rope.query_growth);

    // A family that has `proportional` always needs them.
    if (type == "llama3" || has("proportional"))
      add_divisors("rope_freqs.weight", rope, rope.frequencies);
    if (type == "longrope") {
      add_divisors("rope_factors_long.weight", rope, rope.long_frequencies);
      add_divisors("rope_factors_short.weight", rope, rope.frequencies);
      number("rope.scaling.attn_factor", rope.amplitude);
    }
    if (type != "linear" && type != "yarn") return;
    Fields options(rope.scaling, "config.json: rope");
    const double factor =
        options.get("factor", static_cast<double>(model_.context) / rope.original_context);
    file_.set_text(full_key("rope.scaling.type"), type);
    number("rope.scaling.factor", factor);
    if (type == "yarn") describe_yarn(rope, options, factor);
  }

  void describe_yarn(const arch::Rope& rope, Fields& options, double factor) {
    require(options.get("beta_fast", 32.0) == 32 && options.get("beta_slow", 1.0) == 1,
            "with yarn's usual beta_fast and beta_slow");
    if (!options.get("truncate", true)) {
      require(rules_.takes_untruncated_yarn, "with yarn's truncate");
      reporter_.warn(
          "llama.cpp ignores yarn's truncate: false, as it does for the published model, so some "
          "of its rotary frequencies differ from those of training");
    }
    // It multiplies the usual amplitude by this.
    number("rope.scaling.attn_factor", rope.amplitude / (1 + 0.1 * std::log(std::max(factor, 1.))));
  }

  // What llama.cpp divides the plain frequencies by. A pair that does not turn gets a huge one.
  void add_divisors(const char* name, const arch::Rope& rope,
                    const std::vector<float>& frequencies) {
    const std::int64_t width = rope.rotated_width();
    const at::Tensor plain = at::pow(rope.theta, at::arange(0, width, 2, at::kDouble) / -width);
    file_.add_tensor(
        name, {width / 2}, GgufFile::Type::kF32,
        [divisors = (plain / at::tensor(frequencies)).clamp_max(1e30)] { return divisors; });
  }

  void describe_feed_forward() {
    const char* activation = rules_.activation == arch::Activation::kSilu
                                 ? "with the activation silu"
                                 : "with the activation gelu_pytorch_tanh";
    counts("feed_forward_length", of_each_block([&](const arch::Block& block) {
             const auto* experts = op_in<arch::Experts>(block);
             const auto* mlp = experts ? nullptr : op_in<arch::Mlp>(block);
             require((experts ? experts->activation : mlp->activation) == rules_.activation,
                     activation);
             if (mlp) return mlp->down.inputs;
             return experts->shared ? experts->shared->mlp.down.inputs : experts->down.inputs;
           }));
    const auto* experts = first<arch::Experts>();
    if (!experts) return;
    require(experts->router.renormalises, "with norm_topk_prob");
    count("expert_count", experts->count());
    count("expert_used_count", experts->router.top_k);
    count("expert_feed_forward_length", experts->down.inputs);
    if (experts->shared)
      count("expert_shared_feed_forward_length", experts->shared->mlp.down.inputs);
  }

  // It has the keys of a state-space layer.
  void describe_delta_net(const arch::DeltaNet& net) {
    const std::optional<std::int64_t> period = period_of(of_each_block(
        [](const arch::Block& block) { return op_in<arch::DeltaNet>(block) != nullptr; }));
    require(period.has_value(), "with layer_types whose full layers come at even steps");
    require(net.key_dim == net.value_dim,
            "with linear_key_head_dim equal to linear_value_head_dim");
    count("full_attention_interval", *period);
    count("ssm.conv_kernel", net.convolution.inputs);
    count("ssm.state_size", net.key_dim);
    count("ssm.group_count", net.key_heads);
    count("ssm.time_step_rank", net.value_heads);
    count("ssm.inner_size", net.output.inputs);
  }

  void describe_own(const std::string& key, const Json& value) {
    if (value.is_boolean()) return file_.set_switch(full_key(key), value.get<bool>());
    if (value.is_array())
      return file_.set_list(full_key(key), value.get<std::vector<std::int32_t>>());
    if (value.is_number_integer()) return count(key, value.get<std::int64_t>());
    number(key, value.get<double>());
  }

  const arch::Architecture& model_;
  const GgufRules& rules_;
  GgufFile& file_;
  Reporter& reporter_;
};

}  // namespace

void describe_settings(const arch::Architecture& model, GgufFile& file, Reporter& reporter) {
  SettingsWriter(model, file, reporter).run();
}

}  // namespace hone::exports
