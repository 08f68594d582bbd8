"""QLoRA, against bitsandbytes."""

import json

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file

from support import oracle
from support.bnb import expanded, load_in_4bit, rounding_to_nearest
from support.models import edit_json, make_model
from support.pairs import copying_rows, make_pair_model
from support.parity import HELD_OUT, ROWS, SETTINGS, assert_same_steps
from support.programs import column, generate, hone, refusal, train, write_rows

# More than one group of scales in a matrix, and the last one short.
WIDE = dict(hidden_size=96, intermediate_size=200)


def weights_as_read(model, folder, **keys):
    hone("export", model, format="merged", output=folder, **keys)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_values_are_those_of_bitsandbytes(tmp_path, monkeypatch, family, nested):
    model = make_model(tmp_path / "model", family, **WIDE if family == "llama" else {})
    ours = weights_as_read(model, tmp_path / "out", load_in_4bit=True, use_bnb_nested_quant=nested)
    # It takes the scales' mean in fp32, whose last bit depends on the device and its threads.
    monkeypatch.setattr(torch.Tensor, "mean", lambda scales: torch.mean(scales.double()).float())
    with rounding_to_nearest():
        theirs = expanded(load_in_4bit(model, nested))
    assert len(theirs) == (14 if family == "llama" else 8)
    for name, stored in load_file(model / "model.safetensors").items():
        wanted = (
            stored if name not in theirs else theirs[name].T if family == "gpt2" else theirs[name]
        )
        assert ours[name].equal(wanted), name
        assert (name in theirs) != ours[name].equal(stored)


@pytest.mark.parametrize("nested", [True, False])
def test_a_model_that_is_stored_in_4_bits_loads(tmp_path, job, nested):
    skipped = ["lm_head", "model.layers.1.mlp.up_proj"]
    packed = load_in_4bit(
        make_model(tmp_path / "model", **WIDE), nested, llm_int8_skip_modules=skipped
    )
    packed.save_pretrained(tmp_path / "packed")
    ours = weights_as_read(tmp_path / "packed", tmp_path / "dense")
    theirs = expanded(packed)
    assert len(theirs) == 13 and all(ours[name].equal(wanted) for name, wanted in theirs.items())
    assert "quantization_config" not in json.loads((tmp_path / "dense" / "config.json").read_text())

    keys = job | dict(lora_r=2, max_steps=3)
    runs = [
        train(tmp_path / f"on-{name}", **keys | {"model": tmp_path / name})
        for name in ("packed", "dense")
    ]
    assert column(runs[0], "loss") == approx(column(runs[1], "loss"), rel=1e-6)


def test_qlora_follows_trainer_on_bitsandbytes(tmp_path):
    model = make_model(tmp_path / "model", **WIDE)
    adapter = oracle.make_adapter(tmp_path / "adapter", model)
    with rounding_to_nearest():
        reference = oracle.PeftModel.from_pretrained(
            load_in_4bit(model), adapter, is_trainable=True
        )
    theirs = oracle.train(reference, ROWS, **SETTINGS)
    keys = dict(model=model, adapter_name_or_path=adapter, load_in_4bit=True, **SETTINGS)
    keys |= dict(train_file=write_rows(tmp_path / "rows.jsonl", ROWS), gradient_checkpointing=True)
    assert_same_steps(train(tmp_path / "out", **keys), theirs, 1e-4)
    loaded = oracle.PeftModel.from_pretrained(load_in_4bit(model), tmp_path / "out")
    assert oracle.loss(loaded, HELD_OUT) == approx(oracle.loss(reference, HELD_OUT), rel=2e-3)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_it_learns_in_half_precision_and_with_an_encoder(tmp_path, dtype):
    keys = dict(
        model=make_pair_model(tmp_path / "model", "t5"), lora_r=8, learning_rate=1e-2, max_steps=20
    )
    rows = write_rows(tmp_path / "rows.jsonl", copying_rows(8))
    losses = column(
        train(tmp_path / "out", **keys, train_file=rows, dtype=dtype, load_in_4bit=True), "loss"
    )
    assert losses[-1] < 0.9 * losses[0]


def test_the_whole_model_is_never_in_memory(tmp_path, cluster, job):
    model = make_model(
        tmp_path / "model", hidden_size=512, intermediate_size=1024, num_hidden_layers=8
    )
    size = (model / "model.safetensors").stat().st_size
    cluster.start_worker(max_device_memory=size // 3, model_root=tmp_path)
    keys = job | dict(model=model, lora_r=1, max_steps=1)
    too_large = cluster.submit(**keys)
    assert (
        "would fit with `load_in_4bit: true`"
        in cluster.wait_for(too_large, state="QUEUED")["obstacle"]
    )
    name = cluster.submit(**keys, load_in_4bit=True)
    cluster.hone("wait", name)
    assert size // 8 < cluster.events(name, "metrics")[0]["peak_memory_bytes"] < size // 3

    rows = write_rows(tmp_path / "prompts.jsonl", [{"input_ids": [5, 6, 7]}])
    asked = dict(messages=rows, max_new_tokens=8)
    cluster.hone("download", name, output_dir=tmp_path / "out")
    assert generate(model=tmp_path / "out", load_in_4bit=True, **asked) == [
        cluster.ask("generate", job=name, **asked)
    ]


def test_what_cannot_be_in_4_bits_is_refused(tmp_path, job):
    def run(**keys):
        return refusal("run", **job | keys, output_dir=tmp_path / "out")

    assert "load_in_4bit needs an adapter" in run(load_in_4bit=True)
    assert "does not go with dtype: fp8" in run(load_in_4bit=True, lora_r=2, dtype="fp8")
    assert "'fp4' is not supported" in run(load_in_4bit=True, lora_r=2, bnb_4bit_quant_type="fp4")
    odd = make_model(tmp_path / "odd", intermediate_size=33)
    assert "64 does not divide" in run(model=odd, load_in_4bit=True, lora_r=2)

    packed = tmp_path / "packed"
    load_in_4bit(job["model"]).save_pretrained(packed)
    assert "training needs an adapter" in run(model=packed)
    tensors = load_file(packed / "model.safetensors")
    del tensors["model.layers.0.mlp.up_proj.weight.nested_quant_map"]
    save_file(tensors, packed / "model.safetensors")
    assert "lacks model.layers.0.mlp.up_proj.weight.nested_quant_map" in run(model=packed, lora_r=2)
    edit_json(packed / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    assert "Hone reads bitsandbytes' nf4" in run(model=packed, lora_r=2)
