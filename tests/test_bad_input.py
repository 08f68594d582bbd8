"""Bad input gives one clear message, and destroys nothing."""

import dataclasses
import os
import shutil
import socket

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import TrainingArguments
from trl import ModelConfig, SFTConfig

from support import oracle
from support.models import edit_json
from support.programs import ROOT, hone, refusal, train


@pytest.fixture
def run(tmp_path, job):
    def refused(*words, **keys):
        message = refusal("run", *words, **job | keys, output_dir=tmp_path / "out")
        assert not (tmp_path / "out").exists()
        return message

    return refused


@pytest.fixture
def model(tmp_path, job):
    return shutil.copytree(job["model"], tmp_path / "model")


def test_an_unknown_key_gets_the_nearest_one(tmp_path, run):
    (tmp_path / "job.yaml").write_text("seed: 1\nweight_decai: 0.1\n")
    message = run(tmp_path / "job.yaml", lora_rank=8)
    assert "job.yaml, line 2: unknown key 'weight_decai'; did you mean 'weight_decay'?" in message
    assert "unknown key 'lora_rank'; did you mean 'lora_r'?" in message


def test_missing_files_are_all_named(run):
    message = run(train_file="nowhere.jsonl", model="./nowhere")
    assert "train_file: there is no file nowhere.jsonl" in message
    assert "./nowhere is neither a folder nor a Hub id" in message
    assert "absent.yaml: No such file" in run("absent.yaml")


def test_broken_rows_are_all_named_by_line(tmp_path, run):
    lines = {
        b'{"input_ids": [5, 6]}': None,
        b"": None,
        b'{"input_ids": [5, 6': "not valid JSON",
        b'{"input_ids": [5, 67]}': "input_ids gives the token 67, but the model's embeddings",
        b'{"input_ids": [5, 6], "labels": [6]}': "labels has 1 values, but input_ids has 2",
        b'{"input_ids": [5, 6.5]}': "input_ids must be a list of whole numbers",
        b'{"input_ids": [5, 6], "note": "caf\xe9"}': "its bytes are not utf-8 text; set encoding",
        b'{"body": "text"}': "it has the fields [body], and no known shape",
        b"[1, 2]": "expected a JSON object",
        b'{"messages": [{"role": "narrator", "content": "x"}]}': "messages[0]: the role 'narrator'",
        b'{"messages": [{"role": "user", "body": "x"}]}': "messages[0]: content is missing",
        b'{"messages": [7]}': "messages[0]: expected an object with role and content",
    }
    (tmp_path / "rows.jsonl").write_bytes(b"\n".join(lines))
    message = run(train_file=tmp_path / "rows.jsonl")
    for number, words in enumerate(lines.values(), 1):
        assert (f"rows.jsonl, line {number}: {words or ''}" in message) == (words is not None), (
            message
        )


def test_weights_that_are_cut_short_or_missing(model, run):
    weights = model / "model.safetensors"
    os.truncate(weights, weights.stat().st_size - 10)
    assert "model.safetensors: it is cut short" in run(model=model)
    weights.unlink()
    assert "model.safetensors is missing" in run(model=model)
    os.truncate(model / "config.json", 50)
    assert "config.json: not valid JSON" in run(model=model)


def test_weights_that_do_not_fit_the_config(model, run):
    tensors = load_file(model / "model.safetensors")
    tensors["model.extra.weight"] = tensors.pop("model.norm.weight")
    tensors["model.layers.0.mlp.up_proj.bias"] = torch.zeros(3)
    save_file(tensors, model / "model.safetensors")
    message = run(model=model)
    assert "lacks model.norm.weight" in message
    assert "holds model.extra.weight" in message
    assert "up_proj.bias has the shape [3], but the config implies [48]" in message


def test_an_unknown_architecture_gets_the_known_ones(model, run):
    edit_json(model / "config.json", model_type="falcon")
    assert "'falcon' is not supported; Hone knows bart, bert, cambrian_llama," in run(model=model)


def test_an_adapter_with_other_mathematics_is_refused_by_name(tmp_path, job, run):
    adapter = oracle.make_adapter(tmp_path / "adapter", job["model"], lora_bias=True)
    assert "lora_bias: true is not supported" in run(adapter_name_or_path=adapter)
    assert "give it as adapter_name_or_path" in run(model=adapter)


def test_backend_cuda_does_not_fall_back(tmp_path, job):
    keys = dict(job, backend="cuda", output_dir=tmp_path / "out", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "backend: cuda needs a cuda device" in refusal("run", **keys)


def test_a_dump_does_not_replace_the_data(tmp_path, job):
    rows = shutil.copy(job["train_file"], tmp_path)
    assert "would overwrite train_file" in refusal("check", **job | {"train_file": rows}, dump=rows)


def test_more_steps_than_a_job_can_have(run):
    assert "lower max_steps" in run(max_steps=10**11)


def test_no_server(job):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert f"no server answers at {address}" in refusal("submit", **job, server=address)


def test_an_output_dir_is_replaced_only_when_asked_and_only_by_a_result(tmp_path, job):
    out = tmp_path / "out"
    train(out, **job, lora_r=2)
    (out / "notes.txt").write_text("mine")
    before = sorted(out.rglob("*"))
    assert "is not empty" in refusal("run", **job, output_dir=out)
    refusal(
        "run", "--overwrite_output_dir", **job, output_dir=out, lora_r=2, lora_target_modules="x"
    )
    assert "cannot replace" in refusal(
        "run", "--overwrite_output_dir", **job, output_dir=out, adapter_name_or_path=out
    )
    assert sorted(out.rglob("*")) == before

    train(out, **job | {"max_steps": 2}, overwrite_output_dir=True)
    names = {path.name for path in out.iterdir()}
    assert {"notes.txt", "model.safetensors", "checkpoint-2"} <= names
    assert not {"adapter_config.json", "adapter_model.safetensors", "checkpoint-8"} & names


def test_every_key_of_trainer_and_trl_is_known():
    page = hone("keys").stdout
    fields = {
        field.name
        for kind in (TrainingArguments, SFTConfig, ModelConfig)
        for field in dataclasses.fields(kind)
    }
    assert {name for name in fields if f"`{name}`" not in page} == set()


def test_the_reference_page_is_current():
    assert hone("keys").stdout == (ROOT / "docs" / "job-keys.md").read_text(), (
        "run: hone keys > docs/job-keys.md"
    )
