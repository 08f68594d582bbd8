"""The variants of LoRA, and NEFTune, against PEFT and Trainer."""

import json
import shutil

import bitsandbytes.functional
import pytest
import torch
from peft import LoraConfig, get_peft_model
from pytest import approx
from safetensors.torch import load_file

from support import oracle
from support.models import make_model
from support.parity import HELD_OUT, ROWS, SETTINGS, assert_same_steps, compare, train_warm
from support.programs import column, hone, refusal, write_rows

PATTERNS = dict(
    rank_pattern={"down_proj": 6, "layers.0.self_attn.q_proj": 2}, alpha_pattern={"v_proj": 20}
)


def config_of(folder):
    return json.loads((folder / "adapter_config.json").read_text())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", dict(use_dora=True)),
        ("gpt2", dict(use_dora=True, fan_in_fan_out=True)),
        ("qwen2", dict(use_dora=True, use_rslora=True, **PATTERNS)),
        ("llama", PATTERNS),
        ("llama", dict(target_modules=r".*\.1\..*(q|up)_proj")),
    ],
    ids=str,
)
def test_training_and_merging_follow_peft(tmp_path, family, settings):
    model = make_model(tmp_path / "model", family)
    compare(tmp_path, model, oracle.make_adapter(tmp_path / "adapter", model, **settings))
    hone("export", tmp_path / "result", format="merged", output=tmp_path / "merged")
    wanted = oracle.logits(oracle.load(model, tmp_path / "result"), HELD_OUT)
    assert torch.allclose(
        oracle.logits(oracle.load(tmp_path / "merged"), HELD_OUT), wanted, atol=1e-4
    )


def test_the_keys_make_the_adapter_that_peft_would(tmp_path, job):
    pattern = r".*\.(q_proj|v_proj|down_proj){1,2}"
    keys = dict(lora_r=4, use_dora=True, lora_target_modules=pattern, **PATTERNS)
    train_warm(tmp_path, **job | dict(max_steps=1, learning_rate=0) | keys)
    config = LoraConfig(r=4, lora_alpha=8, use_dora=True, target_modules=pattern, **PATTERNS)
    theirs = get_peft_model(oracle.load(job["model"]), config).state_dict()
    ours = oracle.load(job["model"], tmp_path).state_dict()
    assert {name: one.shape for name, one in ours.items()} == {
        name: one.shape for name, one in theirs.items()
    }
    for name in (name for name in ours if "magnitude" in name):
        assert torch.allclose(ours[name], theirs[name], rtol=1e-5)
    assert config_of(tmp_path)["alpha_pattern"] == PATTERNS["alpha_pattern"]


def test_lora_plus_gives_b_its_own_rate(tmp_path, job):
    adapter = oracle.make_adapter(tmp_path / "adapter", job["model"])
    settings = SETTINGS | dict(learning_rate=1e-3, weight_decay=0)
    theirs = oracle.train(
        oracle.load(job["model"], adapter), ROWS, rates={"lora_B": 8e-3}, **settings
    )
    keys = dict(train_file=write_rows(tmp_path / "rows.jsonl", ROWS), adapter_name_or_path=adapter)
    ours = train_warm(tmp_path / "out", model=job["model"], loraplus_lr_ratio=8, **keys, **settings)
    assert_same_steps(ours, theirs, 1e-4)


def test_neftune_has_trainers_noise_and_only_in_training(tmp_path, job):
    """The random numbers differ, so it compares how far the noise raises a mean loss."""
    model = tmp_path / "model"
    rows = [{"input_ids": row["input_ids"][:6], "labels": row["input_ids"][:6]} for row in ROWS]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    train_warm(model, model=job["model"], train_file=file, max_steps=80, learning_rate=1e-2)
    still = dict(
        max_steps=40, per_device_train_batch_size=30, learning_rate=0.0, neftune_noise_alpha=3
    )
    ours = train_warm(tmp_path / "out", model=model, train_file=file, validation_file=file, **still)
    theirs = oracle.train(oracle.load(model), rows, **still)
    plain = oracle.loss(oracle.load(model), rows)
    assert column(ours, "eval_loss")[-1] == approx(plain, rel=1e-5)
    assert column(theirs, "train_loss")[0] > 1.3 * plain
    assert column(ours, "train_loss")[0] - plain == approx(
        column(theirs, "train_loss")[0] - plain, rel=0.1
    )


def test_a_base_in_8_bits_is_rounded_by_rows_as_bitsandbytes_does(tmp_path, job):
    rounded = oracle.load(job["model"])
    for name, weight in rounded.named_parameters():
        if name.endswith("_proj.weight"):
            codes, largest, _ = bitsandbytes.functional.int8_vectorwise_quant(
                weight.detach().half().float()
            )
            weight.data = codes * largest[:, None] / 127
    rounded.save_pretrained(tmp_path / "rounded")
    keys = job | dict(lora_r=4)
    ours = train_warm(tmp_path / "ours", **keys, load_in_8bit=True)
    wanted = train_warm(tmp_path / "theirs", **keys | dict(model=tmp_path / "rounded"))
    assert column(ours, "loss") == approx(column(wanted, "loss"), rel=1e-5)
    log = hone("export", tmp_path / "ours", format="merged", output=tmp_path / "merged").stderr
    assert "rounded to 8 bits" in log


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_resume_ends_with_the_same_bytes(tmp_path, job, ranks):
    keys = (
        job
        | PATTERNS
        | dict(lora_r=4, use_dora=True, lora_dropout=0.1, loraplus_lr_ratio=4, save_steps=3)
    )
    keys |= dict(neftune_noise_alpha=5, load_in_8bit=True, trainable_token_indices=[5, 6])
    keys |= dict(num_processes=ranks, zero_stage=3) if ranks > 1 else {}
    hone("run", output_dir=tmp_path / "whole", backend="cpu", **keys)
    shutil.copytree(tmp_path / "whole" / "checkpoint-3", tmp_path / "step")
    hone(
        "run",
        output_dir=tmp_path / "rest",
        backend="cpu",
        resume_from_checkpoint=tmp_path / "step",
        **keys,
    )
    whole, rest = (
        load_file(tmp_path / name / "adapter_model.safetensors") for name in ("whole", "rest")
    )
    assert whole.keys() == rest.keys() and all(whole[name].equal(rest[name]) for name in whole)
    other = keys | dict(use_dora=False, resume_from_checkpoint=tmp_path / "step")
    assert "differ in their LoRA's patterns" in refusal("check", **other)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (dict(use_dora=True), "LoRA is off"),
        (dict(loraplus_lr_ratio=4), "is for an adapter"),
        (dict(load_in_8bit=True), "needs an adapter"),
        (dict(lora_r=4, load_in_8bit=True, load_in_4bit=True), "cannot both"),
        (dict(lora_r=4, rank_pattern={"q_proj": 2.5}), "rank_pattern is out of range"),
        (dict(lora_r=4, rank_pattern={"(": 2}), "rank_pattern"),
        (dict(lora_r=4, alpha_pattern={"nowhere": 2}), "nowhere"),
        (dict(lora_r=4, lora_target_modules=".*nowhere"), "nowhere"),
        (dict(neftune_noise_alpha=5, disable_dropout=True), "contradicts disable_dropout"),
    ],
    ids=str,
)
def test_keys_that_cannot_work_are_refused(job, keys, words):
    assert words in refusal("check", **job | keys)
