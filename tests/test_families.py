"""The conformance test: each family of decoders is held to Trainer, and gets all that Llama has."""

import json
import re

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file

from support import oracle
from support.families import FAMILIES, each_family
from support.methods import ENCODERS
from support.models import MODEL_FILES, make_model, pretrained
from support.parity import (
    HELD_OUT,
    ROWS,
    SETTINGS,
    assert_same_steps,
    compare,
    train_warm,
    warm_cluster,
)
from support.programs import ROOT, column, generate, hone, json_lines, write_rows

# They have tests of their own, which give them sources, images or labels.
OTHER_KINDS = {"bart", "marian", "mbart", "t5", "llava", "llava_next", *ENCODERS}
OTHER_KINDS |= {"cambrian_llama", "cambrian_phi3", "idefics3", "smolvlm", "qwen2_5_vl", "qwen3_vl"}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def has_experts(model):
    return any(".experts." in name for name in load_file(model / "model.safetensors"))


def full_adapter(folder, model, **settings):
    """It reaches every linear layer, and any experts."""
    parameters = EXPERTS if has_experts(model) else None
    return oracle.make_adapter(folder, model, target_parameters=parameters, **settings)


def merged(folder, model, **keys):
    hone("export", model, format="merged", output=folder, **keys)
    return folder


def test_the_table_of_families_is_current_and_each_has_a_tiny_model():
    page = hone("families").stdout
    assert page == (ROOT / "docs" / "families.md").read_text(), (
        "run: hone families > docs/families.md"
    )
    tested = {config.get("model_type", name) for name, config in FAMILIES.items()}
    assert set(re.findall(r"^\| `(\w+)` \| (?!Models)", page, re.M)) == tested | OTHER_KINDS


@pytest.mark.parametrize("family", FAMILIES)
def test_every_weight(tmp_path, family):
    model = make_model(tmp_path / "model", family, shard_size="30KB")
    compare(tmp_path, model)
    names = [
        {name for file in folder.glob("model*.safetensors") for name in load_file(file)}
        for folder in (model, tmp_path / "result")
    ]
    assert names[0] == names[1]


@pytest.mark.parametrize("family", FAMILIES)
def test_lora(tmp_path, family):
    model = make_model(tmp_path / "model", family)
    compare(tmp_path, model, full_adapter(tmp_path / "adapter", model))


@each_family("gemma3", "gemma4", "qwen3_5_moe", "qwen3_moe")
def test_a_new_adapter_has_pefts_tensors_and_loads_in_it(tmp_path, family):
    model = make_model(tmp_path / "model", family)
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    held_out = write_rows(tmp_path / "held_out.jsonl", HELD_OUT)
    keys = dict(model=model, train_file=rows, validation_file=held_out, lora_r=4, **SETTINGS)
    train_warm(tmp_path / "ours", **keys)
    ours, theirs = (
        {
            name: tensor.shape
            for name, tensor in load_file(folder / "adapter_model.safetensors").items()
            if not re.search("vis[iu]|multi_modal", name)
        }
        for folder in (tmp_path / "ours", oracle.make_adapter(tmp_path / "theirs", model))
    )
    assert ours == theirs
    loss = json.loads((tmp_path / "ours" / "eval_results.json").read_text())["eval_loss"]
    assert loss == approx(oracle.loss(oracle.load(model, tmp_path / "ours"), HELD_OUT), rel=1e-5)


@each_family("gemma3", "gemma4_moe", "gpt_oss", "mixtral")
def test_a_merged_export_is_the_adapted_model(tmp_path, family):
    model = make_model(tmp_path / "model", family)
    adapter = full_adapter(tmp_path / "adapter", model, init_lora_weights=False)
    result = merged(tmp_path / "merged", model, adapter_name_or_path=adapter)
    wanted = oracle.load(model, adapter).merge_and_unload()
    torch.testing.assert_close(oracle.load(result).state_dict(), wanted.state_dict())
    assert set(load_file(result / "model.safetensors")) == set(
        load_file(model / "model.safetensors")
    )


@each_family("gemma4_text", "gpt_oss", "qwen3_5_moe_text")
def test_qlora_follows_trainer_on_the_rounded_weights(tmp_path, family):
    model = make_model(tmp_path / "model", family)
    rounded = merged(tmp_path / "rounded", model, load_in_4bit=True)
    before, after = (load_file(folder / "model.safetensors") for folder in (model, rounded))
    changed = {name for name, tensor in before.items() if not tensor.equal(after[name])}
    matrices = {name for name in before if re.search(r"(_proj|\.w\d)(\.weight)?$", name)}
    assert {name for name in matrices if not re.search("vis[iu]|multi_modal", name)} <= changed
    assert all((before[name] - after[name]).norm() < 0.15 * before[name].norm() for name in changed)

    adapter = full_adapter(tmp_path / "adapter", model)
    theirs = oracle.train(oracle.load(rounded, adapter), ROWS, **SETTINGS)
    keys = dict(model=model, adapter_name_or_path=adapter, load_in_4bit=True, **SETTINGS)
    ours = train_warm(
        tmp_path / "out", train_file=write_rows(tmp_path / "rows.jsonl", ROWS), **keys
    )
    assert_same_steps(ours, theirs, 1e-4)


@each_family("gemma4", "qwen3_5_moe_text")
@pytest.mark.parametrize("stage", [pytest.param(2, marks=pytest.mark.long), 3])
def test_ranks_that_recompute_in_several_passes_follow_trainer(tmp_path, family, stage):
    ranks = dict(num_processes=2, zero_stage=stage, per_device_train_batch_size=2)
    pieces = dict(gradient_checkpointing=True, max_tokens_per_pass=25)
    # An epoch's last step has one row, and so leaves a rank without any.
    compare(
        tmp_path, make_model(tmp_path / "model", family), only_hone=ranks | pieces, rows=ROWS[:29]
    )


@each_family("gemma4", "gpt_oss", "qwen3_5_moe_text")
@pytest.mark.parametrize("lora", [False, True], ids=["every weight", "lora"])
def test_a_resume_ends_with_the_same_bytes(tmp_path, family, lora):
    model = make_model(tmp_path / "model", family)
    keys = dict(model=model, train_file=write_rows(tmp_path / "rows.jsonl", ROWS), dtype="bf16")
    keys |= SETTINGS | dict(max_steps=6, save_steps=3, logging_steps=2)
    if lora:
        keys |= dict(lora_r=4, lora_target_parameters=EXPERTS if has_experts(model) else None)
    cluster = warm_cluster()
    job = cluster.submit(**keys)
    cluster.hone("wait", job)
    cluster.hone("download", job, output_dir=tmp_path / "whole")
    cluster.hone("download", job, step=3, output_dir=tmp_path / "third")
    resumed = train_warm(
        tmp_path / "resumed", resume_from_checkpoint=tmp_path / "third" / "checkpoint-3", **keys
    )
    whole = json.loads((tmp_path / "whole" / "trainer_state.json").read_text())
    for name in ("loss", "aux_loss"):
        assert column(resumed, name) == column(whole, name)
    file = "adapter_model.safetensors" if lora else "model.safetensors"
    assert (tmp_path / "resumed" / file).read_bytes() == (tmp_path / "whole" / file).read_bytes()


@pytest.mark.long
def test_published_granite_follows_transformers(tmp_path):
    model = pretrained("ibm-granite/granite-4.0-350m", (*MODEL_FILES, "chat_template.jinja"))
    dump = tmp_path / "tokens.jsonl"
    hone("check", model=model, train_file=ROOT / "examples/orders/validation.jsonl", dump=dump)
    rows = json_lines(dump.read_text())
    adapter = oracle.make_adapter(tmp_path / "adapter", model)
    settings = dict(per_device_train_batch_size=1, learning_rate=1e-4, fp64_sums=True)
    compare(tmp_path, model, adapter, rows[:20], rows[20:], **settings)

    prompt = rows[0]["input_ids"][: rows[0]["labels"].count(-100) - 1]
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"input_ids": prompt}])
    [answer] = generate(model=model, messages=prompts, max_new_tokens=20, dtype="fp32")
    wanted = oracle.load(model).generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)
    assert answer["token_ids"] == wanted[0, len(prompt) :].tolist()
