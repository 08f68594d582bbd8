#include "worker/export/gguf_tensors.h"

#include <map>

namespace hone::exports {
namespace {

at::Tensor as_it_is(const at::Tensor& values) { return values; }

// transformers turns a head's first half against its second, and llama.cpp's Llama turns
// neighbours.
Layout with_halves_interleaved(std::int64_t head_dim) {
  return [=](const at::Tensor& rows) {
    return rows.unflatten(0, {-1, 2, head_dim / 2}).transpose(1, 2).flatten(0, 2);
  };
}

// transformers has the value heads of one key head side by side. llama.cpp has the first of every
// key head, then the second, and so on. They are the last entries along `axis`, `width` for each.
Layout with_value_heads_tiled(const arch::DeltaNet& net, std::int64_t width, int axis = 0) {
  return [&net, width, axis](const at::Tensor& all) {
    const std::int64_t values = net.value_heads * width;
    const std::vector<at::Tensor> parts =
        all.split_with_sizes({all.size(axis) - values, values}, axis);
    const at::Tensor heads = parts[1].unflatten(axis, {net.key_heads, -1, width});
    return at::cat({parts[0], heads.transpose(axis, axis + 1).flatten(axis, axis + 2)}, axis);
  };
}

class TensorLister {
 public:
  explicit TensorLister(const MergedWeights& weights) : weights_(weights) {
    for (const MergedWeights::Entry& entry : weights.entries()) entries_[entry.name] = &entry;
  }

  std::vector<GgufTensor> run() {
    add_head();
    const arch::Stack& decoder = model_.decoder();
    path_ = decoder.path;
    add_input(decoder.text_input());
    add_norm("output_norm", decoder.final_norm);
    for (std::size_t index = 0; index < decoder.blocks.size(); ++index) {
      path_ = decoder.block_path(index);
      block_ = index;
      const arch::Block& block = decoder.blocks[index];
      for (const arch::Sublayer& sublayer : block.sublayers)
        std::visit([&](const auto& op) { add_layer(sublayer, op); }, sublayer.op);
      if (block.output_scale) add("layer_output_scale.weight", block.output_scale->path);
    }
    return tensors_;
  }

 private:
  enum class Precision { kOfMatrices, kFull };

  // `path` is from the current block or stack. A vector always has full precision.
  void add(const std::string& name, const std::string& path, const Layout& layout = as_it_is,
           Precision precision = Precision::kOfMatrices) {
    const MergedWeights::Entry& entry = *entries_.at(arch::join_path(path_, path));
    // On a tensor without memory, the layout gives its shape alone.
    const std::vector<std::int64_t> shape = layout(at::empty(entry.shape, at::kMeta)).sizes().vec();
    const std::size_t dot = std::min(name.find('.'), name.size());
    const auto renamed = rules_.renames.find(name.substr(0, dot));
    tensors_.push_back(
        {(block_ ? fmt::format("blk.{}.", *block_) : "") +
             (renamed == rules_.renames.end() ? name : renamed->second + name.substr(dot)),
         shape, block_, shape.size() == 1 || precision == Precision::kFull, &entry, layout});
  }

  void add_norm(const std::string& name, const std::optional<arch::Norm>& norm) {
    if (!norm) return;
    add(name + ".weight", norm->path + ".weight",
        [offset = norm->offset](const at::Tensor& weight) {
          return weight.to(at::kFloat) + offset;
        });
  }

  // The layout is that of the bias too.
  void add_linear(const std::string& name, const arch::Linear& linear, std::size_t part = 0,
                  const Layout& layout = as_it_is, Precision precision = Precision::kOfMatrices) {
    add(name + ".weight", linear.parts[part].path + ".weight", layout, precision);
    if (linear.has_bias) add(name + ".bias", linear.parts[part].path + ".bias", layout);
  }

  void add_head() {
    using enum arch::GgufRules::Head;
    if (!weights_.is_tied() && rules_.head == kTied)
      refuse("{}", rules_.refusal("with tie_word_embeddings, and no adapter on the head"));
    if (!weights_.is_tied()) add("output.weight", model_.head.path + ".weight");
    if (weights_.is_tied() && rules_.head == kOwn)
      add("output.weight", model_.decoder().table_path() + ".weight");
  }

  void add_input(const arch::TokenInput& input) {
    add("token_embd.weight", input.tokens.path + ".weight");
    if (!input.layer_inputs) return;
    add("per_layer_token_embd.weight", input.layer_inputs->table.path + ".weight",
        [rows = input.tokens.rows](const at::Tensor& table) { return table.narrow(0, 0, rows); });
    add_linear("per_layer_model_proj", input.layer_inputs->projection);
    add_norm("per_layer_proj_norm", input.layer_inputs->norm);
  }

  void add_layer(const arch::Sublayer& sublayer, const arch::Attention& attention) {
    add_norm("attn_norm", sublayer.before);
    add_norm("post_attention_norm", sublayer.after);
    if (attention.qk_norms) {
      add_norm("attn_q_norm", attention.qk_norms->query);
      if (!attention.borrows_keys) add_norm("attn_k_norm", attention.qk_norms->key);
    }
    const std::size_t parts = attention.qkv.parts.size();
    const Layout turned =
        rules_.turns_neighbours ? with_halves_interleaved(attention.head_dim) : as_it_is;
    add_linear(parts == 1 && !attention.borrows_keys ? "attn_qkv" : "attn_q", attention.qkv, 0,
               turned);
    if (parts > 1) add_linear("attn_k", attention.qkv, 1, turned);
    if (parts > 2) add_linear("attn_v", attention.qkv, 2);
    if (attention.sinks) add("attn_sinks.weight", attention.sinks->path);
    add_linear("attn_output", attention.output);
  }

  // The other kinds come with an encoder of text or of images.
  template <class Layer>
  static void add_layer(const arch::Sublayer& /*sublayer*/, const Layer& /*layer*/) {
    refuse("GGUF is for models without an encoder");
  }

  void add_layer(const arch::Sublayer& sublayer, const arch::DeltaNet& net) {
    const Layout by_channel = with_value_heads_tiled(net, net.value_dim);
    const Layout by_head = with_value_heads_tiled(net, 1);
    add_norm("attn_norm", sublayer.before);
    add_linear("attn_qkv", net.input, 0, by_channel);
    add_linear("attn_gate", net.input, 1, by_channel);
    add_linear("ssm_beta", net.input, 2, by_head);
    add_linear("ssm_alpha", net.input, 3, by_head);
    add_linear(
        "ssm_conv1d", net.convolution, 0,
        [=](const at::Tensor& taps) { return by_channel(taps.squeeze(1)); }, Precision::kFull);
    add("ssm_a", net.a_log.path,
        [=](const at::Tensor& logs) { return -by_head(logs).to(at::kFloat).exp(); });
    add("ssm_dt.bias", net.dt_bias.path, by_head);
    add_norm("ssm_norm", net.norm);
    add_linear("ssm_out", net.output, 0, with_value_heads_tiled(net, net.value_dim, 1));
  }

  void add_layer(const arch::Sublayer& sublayer, const arch::Mlp& mlp) {
    if (mlp.layer_input) {
      add_linear("inp_gate", mlp.up);
      add_linear("proj", mlp.down);
      add_norm("post_norm", sublayer.after);
      return;
    }
    add_norm("ffn_norm", sublayer.before);
    add_norm("post_ffw_norm", sublayer.after);
    add_mlp(mlp, "");
  }

  void add_mlp(const arch::Mlp& mlp, const std::string& suffix) {
    if (rules_.joins_gate) {
      add_linear("ffn_up" + suffix, mlp.up);
    } else {
      for (std::size_t half = 0; const char* name : {"ffn_gate", "ffn_up"}) {
        const auto cut = [half](const at::Tensor& both) { return both.chunk(2)[half]; };
        const bool is_joined = mlp.up.parts.size() == 1;
        add_linear(name + suffix, mlp.up, is_joined ? 0 : half, is_joined ? Layout(cut) : as_it_is);
        ++half;
      }
    }
    add_linear("ffn_down" + suffix, mlp.down);
  }

  void add_layer(const arch::Sublayer& sublayer, const arch::Experts& experts) {
    add_norm("ffn_norm", sublayer.before);
    add_norm("post_ffw_norm", sublayer.after);
    add_norm("pre_ffw_norm_2", experts.before);
    add_norm("post_ffw_norm_2", experts.after);
    const arch::Router& router = experts.router;
    // Rounding would change which experts are picked.
    add_linear("ffn_gate_inp", router.logits, 0, as_it_is, Precision::kFull);
    if (router.norm_weight) add("ffn_gate_inp.scale", router.norm_weight->path);
    if (router.expert_scales) add("ffn_down_exps.scale", router.expert_scales->path);

    for (std::int64_t half = 0; const char* name : {"ffn_gate_exps", "ffn_up_exps"}) {
      add_stack(name, experts.gate_up, experts.gate_up_bias,
                [half, alternate = experts.clamps](const at::Tensor& both) {
                  return alternate ? both.slice(1, half, {}, 2) : both.chunk(2, 1)[half];
                });
      ++half;
    }
    add_stack("ffn_down_exps", experts.down, experts.down_bias, as_it_is);
    if (experts.shared) add_shared(*experts.shared);
  }

  // The layout sees the experts along the first axis, and their outputs along the second.
  void add_stack(const std::string& name, const arch::StackedLinear& stack,
                 const std::optional<arch::BareTensor>& bias, const Layout& layout) {
    add(name + ".weight", stack.path, [layout, swaps = stack.transposed](const at::Tensor& all) {
      return layout(swaps ? all.transpose(1, 2) : all);
    });
    if (bias) add(name + ".bias", bias->path, layout, Precision::kFull);
  }

  void add_shared(const arch::SharedExpert& shared) {
    add_norm("ffn_norm", shared.before);
    add_norm("post_ffw_norm_1", shared.after);
    add_mlp(shared.mlp, "_shexp");
    if (shared.gate)
      add_linear("ffn_gate_inp_shexp", *shared.gate, 0,
                 [](const at::Tensor& row) { return row[0]; });
  }

  const MergedWeights& weights_;
  const arch::Architecture& model_ = weights_.model_plan().model->architecture();
  const arch::GgufRules& rules_ = *model_.gguf;
  std::map<std::string, const MergedWeights::Entry*> entries_;
  // Of the block or the stack that is being added.
  std::string path_;
  std::optional<std::int64_t> block_;
  std::vector<GgufTensor> tensors_;
};

}  // namespace

std::vector<GgufTensor> list_tensors(const MergedWeights& weights) {
  return TensorLister(weights).run();
}

}  // namespace hone::exports
