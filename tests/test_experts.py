"""What is particular to mixtures of experts: LoRA's reach, the balancing loss, and MXFP4."""

import json
import shutil

import pytest
import torch
from datasets import Dataset
from pytest import approx
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from trl import SFTConfig, SFTTrainer

from support import oracle
from support.models import SMOLLM, edit_json, make_model, pretrained
from support.parity import HELD_OUT, ROWS, SETTINGS, assert_same_steps, compare, train_warm
from support.programs import column, hone, refusal, write_rows


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", ROWS)


@pytest.mark.parametrize("weight", [None, 0.0, 2.0])
def test_the_balancing_loss_is_trls_however_the_step_is_cut(tmp_path, rows, weight):
    model = make_model(tmp_path / "model", "mixtral")
    settings = SETTINGS | dict(max_steps=6, router_aux_loss_coef=weight)
    options = dict(use_cpu=True, bf16=False, logging_steps=1, save_strategy="no", report_to=[])
    trainer = SFTTrainer(
        oracle.load(model),
        SFTConfig(tmp_path / "trl", **settings, **options),
        data_collator=oracle.collate,
        train_dataset=Dataset.from_list(ROWS),
        processing_class=AutoTokenizer.from_pretrained(pretrained(SMOLLM)),
    )
    trainer.train()
    theirs = vars(trainer.state)
    cut = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, max_tokens_per_pass=20)
    ours = train_warm(
        tmp_path / "out", model=model, train_file=rows, logging_steps=1, **settings | cut
    )
    for name in ("loss", "aux_loss", "grad_norm"):
        assert column(ours, name) == approx(column(theirs, name), rel=1e-4), name
    assert len(column(ours, "aux_loss")) == (0 if weight == 0 else 6)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", dict(target_modules=["w2"])),
        ("qwen3_moe", dict(target_modules=["gate_proj", "up_proj", "gate"], use_rslora=True)),
        ("gpt_oss", dict(target_modules=[], target_parameters=["1.mlp.experts.gate_up_proj"])),
        ("mixtral", dict(target_modules=["o_proj"], modules_to_save=["gate", "experts"])),
    ],
    ids=str,
)
def test_an_adapter_on_some_of_the_experts_follows_peft(tmp_path, family, settings):
    model = make_model(tmp_path / "model", family)
    compare(tmp_path, model, oracle.make_adapter(tmp_path / "adapter", model, **settings))


@pytest.mark.parametrize(
    ("family", "keys", "words"),
    [
        ("mixtral", {}, "covers the experts"),
        ("mixtral", dict(lora_target_modules="q_proj"), "covers none of the experts"),
        ("gpt_oss", {}, "lora_target_parameters: [experts.gate_up_proj, experts.down_proj]"),
        ("gpt_oss", dict(lora_target_parameters="down_proj"), "covers 2 of the 4 matrices"),
    ],
)
def test_the_log_says_whether_the_experts_are_covered(tmp_path, rows, family, keys, words):
    checked = hone("check", model=make_model(tmp_path, family), train_file=rows, lora_r=2, **keys)
    assert words in checked.stdout + checked.stderr


@pytest.mark.parametrize(
    ("family", "keys", "words"),
    [
        ("mixtral", dict(lora_dropout=0.1), "set lora_dropout to 0"),
        ("mixtral", dict(lora_target_modules="w1"), "w1 and w3 as one matrix"),
        ("gpt_oss", dict(lora_target_parameters="experts.gate_up"), "experts.gate_up_proj"),
        ("gpt_oss", dict(lora_target_modules="down_proj"), "lora_target_parameters"),
        ("llama", dict(lora_target_parameters="down_proj"), "which the model lacks"),
    ],
)
def test_targets_that_cannot_work_are_refused(tmp_path, rows, family, keys, words):
    model = make_model(tmp_path, family)
    assert words in refusal("check", model=model, train_file=rows, lora_r=2, **keys)


def test_experts_may_be_stacked_in_the_files_or_apart(tmp_path, rows):
    apart = make_model(tmp_path / "apart", "qwen3_moe")
    oracle.load(apart).save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in load_file(
        tmp_path / "stacked/model.safetensors"
    )
    results = []
    for model in (apart, tmp_path / "stacked"):
        train_warm(model / "out", model=model, train_file=rows, **SETTINGS | dict(max_steps=3))
        assert set(load_file(model / "out/model.safetensors")) == set(
            load_file(model / "model.safetensors")
        )
        results.append(oracle.load(model / "out").state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """A gpt-oss as it is published, and its twin with the weights that transformers makes of it."""
    folder = tmp_path_factory.mktemp("mxfp4")
    dense = make_model(folder / "dense", "gpt_oss", intermediate_size=64)
    packed = shutil.copytree(dense, folder / "packed")
    weights, stored = load_file(dense / "model.safetensors"), {}
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        stored[name] = blocks, torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
    save_file(
        weights
        | {f"{name}_blocks": pair[0] for name, pair in stored.items()}
        | {f"{name}_scales": pair[1] for name, pair in stored.items()},
        packed / "model.safetensors",
    )
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    expanded = {
        name: convert_moe_packed_tensors(*pair, dtype=torch.float32)
        for name, pair in stored.items()
    }
    save_file(
        weights | {name: each.contiguous() for name, each in expanded.items()},
        dense / "model.safetensors",
    )
    return packed, dense


@pytest.mark.parametrize("lora", [False, True], ids=["every weight", "lora"])
def test_gpt_oss_trains_from_its_published_4_bits(tmp_path, rows, mxfp4, lora):
    packed, dense = mxfp4
    targets = dict(target_parameters=["gate_up_proj", "down_proj"])
    adapter = oracle.make_adapter(tmp_path / "adapter", dense, **targets) if lora else None
    reference = oracle.load(dense, adapter)
    theirs = oracle.train(reference, ROWS, **SETTINGS)
    result = tmp_path / "out"
    keys = dict(model=packed, adapter_name_or_path=adapter, train_file=rows, logging_steps=1)
    assert_same_steps(train_warm(result, **keys, **SETTINGS), theirs, 1e-4)
    if lora:
        hone(
            "export",
            packed,
            adapter_name_or_path=result,
            format="merged",
            output=tmp_path / "merged",
        )
        result = tmp_path / "merged"
    assert "quantization_config" not in json.loads((result / "config.json").read_text())
    assert oracle.loss(oracle.load(result), HELD_OUT) == approx(
        oracle.loss(reference, HELD_OUT), rel=1e-4
    )
