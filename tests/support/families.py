"""A tiny config for each family of decoders, and for each form that one takes."""

import pytest

VOCABULARY = 67

LLAMA = dict(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=128,
    eos_token_id=2,
)
# For heads of which two pairs turn. Sequences of over 12 tokens take the long factors.
LONGROPE = dict(
    original_max_position_embeddings=12,
    rope_parameters=dict(rope_type="longrope", short_factor=[1.0, 1.5], long_factor=[2.0, 9.0]),
)
# Each has something that the others lack.
FAMILIES = {
    "llama": dict(
        LLAMA, tie_word_embeddings=True, pad_token_id=2, attention_bias=True, mlp_bias=True
    ),
    "mistral": dict(LLAMA, sliding_window=5, head_dim=16),
    "qwen2": dict(LLAMA, use_sliding_window=True, sliding_window=7, max_window_layers=1),
    "qwen3": dict(LLAMA, head_dim=16, tie_word_embeddings=True),
    "phi3": dict(LLAMA, sliding_window=6, partial_rotary_factor=0.5, pad_token_id=2),
    "olmo2": dict(LLAMA, attention_bias=True),
    "gpt2": dict(
        vocab_size=VOCABULARY,
        n_embd=32,
        n_head=4,
        n_layer=2,
        n_positions=128,
        bos_token_id=1,
        eos_token_id=2,
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
        scale_attn_by_inverse_layer_idx=True,
    ),
}

GEMMA = dict(LLAMA, head_dim=16, sliding_window=6, pad_token_id=2)
SLIDING_AND_FULL = ["sliding_attention", "full_attention"]
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=8, rope_theta=100.0)
GEMMA3 = dict(
    GEMMA,
    sliding_window_pattern=2,
    query_pre_attn_scalar=10,
    rope_scaling=dict(rope_type="linear", factor=8.0),
)
GEMMA4 = dict(GEMMA, global_head_dim=32, final_logit_softcapping=3.0, layer_types=SLIDING_AND_FULL)
# As the small ones are, and as the large ones.
GEMMA4_SHARING = dict(
    GEMMA4,
    num_hidden_layers=5,
    layer_types=[*SLIDING_AND_FULL, "sliding_attention", *SLIDING_AND_FULL],
    num_kv_shared_layers=2,
    use_double_wide_mlp=True,
    vocab_size_per_layer_input=VOCABULARY,
    hidden_size_per_layer_input=16,
)
GEMMA4_LARGE = dict(GEMMA4, attention_k_eq_v=True, num_global_key_value_heads=1)
GRANITE = dict(
    LLAMA,
    embedding_multiplier=3.0,
    attention_multiplier=0.2,
    residual_multiplier=0.6,
    logits_scaling=1.5,
    tie_word_embeddings=True,
)
MINISTRAL3 = dict(
    LLAMA, head_dim=16, pad_token_id=2, rope_parameters=dict(YARN, llama_4_scaling_beta=0.5)
)
# The weight is large enough for a fault in the balancing loss to show.
EXPERTS = dict(num_experts_per_tok=2, router_aux_loss_coef=0.1)
QWEN3_5 = dict(
    LLAMA,
    head_dim=32,
    num_hidden_layers=3,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    # A head of a delta net may give nearly nothing, whose norm would magnify its rounding.
    rms_norm_eps=1e-3,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    rope_parameters=dict(rope_type="default", rope_theta=100.0, mrope_section=[2, 1, 1]),
)
QWEN3_5_MOE = dict(
    QWEN3_5,
    **EXPERTS,
    hidden_size=64,
    num_experts=4,
    moe_intermediate_size=16,
    shared_expert_intermediate_size=32,
)
FAMILIES |= {
    "gemma2": dict(
        GEMMA, query_pre_attn_scalar=4, attn_logit_softcapping=1.0, final_logit_softcapping=3.0
    ),
    "gemma3_text": GEMMA3,
    "gemma4_text": GEMMA4_SHARING,
    "gemma4_moe": dict(
        GEMMA4_LARGE,
        model_type="gemma4_text",
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=16,
    ),
    "gemma4_unified_text": GEMMA4_LARGE,
    "olmo3": dict(LLAMA, sliding_window=6, layer_types=SLIDING_AND_FULL, rope_scaling=YARN),
    "smollm3": dict(LLAMA, no_rope_layer_interval=2, pad_token_id=2, bos_token_id=1),
    "granite": GRANITE,
    "granitemoehybrid": dict(
        GRANITE,
        layer_types=["attention"] * 2,
        num_local_experts=0,
        num_experts_per_tok=0,
        shared_intermediate_size=48,
        position_embedding_type="rope",
        mamba_n_heads=8,
    ),
    "ministral": dict(LLAMA, head_dim=16, sliding_window=5, layer_types=SLIDING_AND_FULL),
    "ministral3": MINISTRAL3,
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "mixtral": dict(LLAMA, **EXPERTS, num_local_experts=4, sliding_window=9),
    "qwen3_moe": dict(
        LLAMA,
        **EXPERTS,
        head_dim=16,
        num_hidden_layers=3,
        mlp_only_layers=[1],
        num_experts=6,
        moe_intermediate_size=16,
    ),
    "gpt_oss": dict(
        LLAMA, **EXPERTS, head_dim=16, intermediate_size=32, num_local_experts=4, sliding_window=6
    ),
}

TOWER = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
QWEN_TOWER = dict(depth=1, hidden_size=16, intermediate_size=32, num_heads=2, patch_size=4)
# Checkpoints whose text model is trained, and whose tower is only carried.
WITH_TOWER = {
    "gemma3": dict(
        text_config=GEMMA3,
        vision_config=dict(TOWER, image_size=8, patch_size=4),
        mm_tokens_per_image=4,
    ),
    "gemma4": dict(
        text_config=GEMMA4_SHARING,
        vision_config=dict(
            TOWER,
            num_key_value_heads=2,
            head_dim=8,
            patch_size=4,
            position_embedding_size=8,
            use_clipped_linears=True,
        ),
    ),
    "gemma4_unified": dict(
        text_config=GEMMA4_LARGE,
        vision_config=dict(patch_size=2, mm_embed_dim=16, mm_posemb_size=8, output_proj_dims=16),
    ),
    "mistral3": dict(
        text_config=dict(MINISTRAL3, model_type="ministral3"),
        vision_config=dict(TOWER, image_size=8, patch_size=4, head_dim=8),
        image_token_index=1,
    ),
    "qwen3_5": dict(
        text_config=QWEN3_5,
        vision_config=dict(QWEN_TOWER, out_hidden_size=32, num_position_embeddings=4),
    ),
    "qwen3_5_moe": dict(
        text_config=QWEN3_5_MOE,
        vision_config=dict(QWEN_TOWER, out_hidden_size=64, num_position_embeddings=4),
    ),
}
FAMILIES |= WITH_TOWER


def of_text_model(family, **changes):
    """Those changes as changes to the family's config, which may hold its text model's."""
    text = FAMILIES[family].get("text_config", FAMILIES[family])
    if "vocab_size" in changes and "vocab_size_per_layer_input" in text:
        changes["vocab_size_per_layer_input"] = changes["vocab_size"]
    return {"text_config": text | changes} if family in WITH_TOWER else changes


def each_family(*in_ci, also=()):
    """Parametrises a test over all families. The others than these run with --long."""
    assert set(in_ci) <= set(FAMILIES)
    cases = [
        pytest.param(name, marks=[] if name in in_ci else pytest.mark.long) for name in FAMILIES
    ]
    return pytest.mark.parametrize("family", [*cases, *also])
