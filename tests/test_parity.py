"""Hone gives what transformers' Trainer gives, step by step."""

import json

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file

from support import oracle
from support.families import LONGROPE
from support.models import DISTILGPT2, SMOLLM, edit_json, make_model, pretrained
from support.parity import HELD_OUT, ROWS, SETTINGS, compare, train_warm
from support.programs import ROOT, column, hone, json_lines, train, write_rows


def test_the_comparison_fails_at_a_rate_of_zero(tmp_path):
    with pytest.raises(AssertionError, match="loss"):
        compare(tmp_path, make_model(tmp_path / "model"), only_hone={"learning_rate": 0})


@pytest.mark.parametrize(
    "settings",
    [
        dict(target_modules=["v_proj", "up_proj"], use_rslora=True),
        dict(target_modules=r".*\.1\.self_attn\.[qk]_proj"),
        dict(target_modules=["o_proj"], modules_to_save=["lm_head", "norm"]),
        dict(target_modules=["o_proj"], modules_to_save=["embed_tokens"]),
        dict(target_modules=["q_proj", "lm_head"]),
    ],
    ids=["some targets", "a pattern", "a saved head", "saved embeddings", "an adapted head"],
)
def test_other_adapters(tmp_path, settings):
    model = make_model(tmp_path / "model", "llama")
    compare(tmp_path, model, oracle.make_adapter(tmp_path / "adapter", model, **settings))


@pytest.mark.parametrize(
    "settings",
    [
        dict(train_sampling_strategy="random", seed=7),
        dict(
            train_sampling_strategy="random",
            data_seed=3,
            dataloader_drop_last=True,
            per_device_eval_batch_size=len(HELD_OUT),
        ),
        dict(
            max_steps=-1, num_train_epochs=2.6, eval_strategy="epoch", eval_steps=None, eval_delay=2
        ),
        dict(label_smoothing_factor=0.1, adam_beta1=0.8, adam_beta2=0.95, adam_epsilon=1e-6),
        dict(
            lr_scheduler_type="reduce_lr_on_plateau",
            lr_scheduler_kwargs={"patience": 1, "threshold": 0.2, "factor": 0.5, "cooldown": 1},
            metric_for_best_model="loss",
            eval_steps=2,
        ),
    ],
    ids=["shuffled", "last batch dropped", "epochs", "smoothing and betas", "plateau"],
)
def test_other_settings(tmp_path, settings):
    compare(tmp_path, make_model(tmp_path / "model", "qwen3"), **settings)


@pytest.mark.parametrize(
    "layout",
    [
        dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, max_tokens_per_pass=25),
        dict(gradient_checkpointing=True),
        dict(kernels="plain"),
    ],
    ids=["accumulation", "recomputation", "plain"],
)
def test_the_layout_changes_nothing(tmp_path, layout):
    compare(tmp_path, make_model(tmp_path / "model", "qwen2"), only_hone=layout)


@pytest.mark.parametrize("method", [pytest.param("full", marks=pytest.mark.long), "lora"])
def test_pretrained_weights(tmp_path, method):
    if method == "lora":
        model, template = pretrained(SMOLLM), None
        adapter = oracle.make_adapter(tmp_path / "adapter", model)
    else:
        model, template, adapter = tmp_path / "model", "chatml", None
        oracle.load(pretrained(DISTILGPT2)).save_pretrained(model)
        edit_json(model / "config.json", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    dump = tmp_path / "tokens.jsonl"
    chats = ROOT / "examples" / "orders" / "validation.jsonl"
    tokenizer = SMOLLM if method == "lora" else DISTILGPT2
    hone("check", model=tokenizer, chat_template=template, train_file=chats, dump=dump)
    rows = json_lines(dump.read_text())
    settings = dict(per_device_train_batch_size=1, learning_rate=1e-4 if adapter else 2e-5)
    compare(tmp_path, model, adapter, rows[:20], rows[20:], fp64_sums=True, **settings)


ROPES = {
    "linear": {"factor": 4.0},
    "llama3": {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    },
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 32},
}


def evaluate(folder, model):
    rows = write_rows(folder / "validation.jsonl", HELD_OUT)
    output = folder / "evaluation"
    hone(
        "run",
        "--overwrite_output_dir",
        model=model,
        validation_file=rows,
        output_dir=output,
        dtype="fp32",
    )
    return json.loads((output / "eval_results.json").read_text())["eval_loss"]


@pytest.mark.parametrize("kind", ROPES)
def test_rope_as_transformers_4_and_5_write_it(tmp_path, kind):
    parameters = {"rope_type": kind, "rope_theta": 100.0, **ROPES[kind]}
    model = make_model(tmp_path / "model", "qwen3", rope_parameters=parameters)
    wanted = oracle.loss(oracle.load(model), HELD_OUT)
    assert evaluate(tmp_path, model) == approx(wanted, rel=1e-6)

    old_form = dict(rope_parameters=None, rope_theta=100.0, layer_types=None)
    edit_json(model / "config.json", rope_scaling={"type": kind, **ROPES[kind]}, **old_form)
    assert evaluate(tmp_path, model) == approx(wanted, rel=1e-6)
    edit_json(model / "config.json", rope_scaling=None)
    assert evaluate(tmp_path, model) != approx(wanted, rel=1e-4)


@pytest.mark.parametrize("spelling", ["longrope", "su", "yarn"])
def test_longrope_is_chosen_for_each_row_by_its_own_length(tmp_path, spelling):
    """In transformers, one long row switches its whole batch, so each row goes alone."""
    model = make_model(tmp_path / "model", "phi3", **LONGROPE)
    reference = oracle.load(model)
    assert {len(row["input_ids"]) > 12 for row in HELD_OUT} == {False, True}
    counts = [sum(label != -100 for label in row["labels"][1:]) for row in HELD_OUT]
    losses = [
        oracle.loss(reference, [row]) * count for row, count in zip(HELD_OUT, counts, strict=True)
    ]
    factors = {key: LONGROPE["rope_parameters"][key] for key in ("short_factor", "long_factor")}
    old_form = dict(rope_parameters=None, rope_scaling={"type": spelling, **factors})
    edit_json(model / "config.json", **old_form, partial_rotary_factor=0.5)
    assert evaluate(tmp_path, model) == approx(sum(losses) / sum(counts), rel=1e-6)
    assert evaluate(tmp_path, model) != approx(oracle.loss(reference, HELD_OUT), rel=1e-4)


def test_a_stored_head_that_differs_is_untied(tmp_path, job):
    model = make_model(tmp_path / "model", "llama")
    tensors = load_file(model / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    assert evaluate(tmp_path, model) == approx(oracle.loss(oracle.load(model), HELD_OUT), rel=1e-6)

    train(tmp_path / "result", **job | {"model": model})
    assert not oracle.load(tmp_path / "result").config.tie_word_embeddings


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
@pytest.mark.parametrize(("dtype", "rounding"), [("bf16", 2**-8), ("fp16", 2**-11)])
def test_half_precision_follows_within_its_rounding(tmp_path, dtype, rounding, family, method):
    model = make_model(tmp_path / "model", family, torch.bfloat16)
    adapter = oracle.make_adapter(tmp_path / "adapter", model) if method == "lora" else None
    theirs = oracle.train(oracle.load(model, adapter), ROWS, **SETTINGS)
    result, rows = tmp_path / "result", write_rows(tmp_path / "train.jsonl", ROWS)
    ours = train_warm(
        result, model=model, adapter_name_or_path=adapter, train_file=rows, dtype=dtype, **SETTINGS
    )

    assert column(ours, "loss") == approx(column(theirs, "loss"), rel=2 * rounding)
    assert column(ours, "loss") != approx(column(theirs, "loss"), rel=1e-6)
    assert column(ours, "grad_norm") == approx(column(theirs, "grad_norm"), rel=10 * rounding)
    stored = load_file(result / ("adapter_model.safetensors" if adapter else "model.safetensors"))
    assert {tensor.dtype for tensor in stored.values()} == {
        torch.float32 if adapter else torch.bfloat16
    }
