"""`hone export`, against PEFT's merge."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import oracle
from support.models import make_model
from support.pairs import make_pair_model
from support.programs import (
    hone,
    refusal,
)


def trained_adapter(folder, model, **settings):
    return oracle.make_adapter(folder, model, init_lora_weights=False, **settings)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", dict(use_rslora=True)),
        ("gpt2", {}),
        ("llama", dict(target_modules=["q_proj", "lm_head"])),
        ("qwen3", dict(target_modules=["o_proj"], modules_to_save=["lm_head", "norm"])),
        ("marian", {}),
        ("t5", dict(target_modules=["q", "wi"], modules_to_save=["lm_head"])),
    ],
    ids=str,
)
def test_a_merged_folder_gives_the_adapters_logits(tmp_path, family, settings):
    model = (make_pair_model if family in ("marian", "t5") else make_model)(
        tmp_path / "model", family
    )
    adapter = trained_adapter(tmp_path / "adapter", model, **settings)
    hone("export", adapter, format="merged", output=tmp_path / "out")
    rows = [{"input_ids": [5, 9, 20, 2], "labels": [6, 7, 8, 2]}]
    wanted = oracle.logits(oracle.load(model, adapter), rows)
    torch.testing.assert_close(
        oracle.logits(oracle.load(tmp_path / "out"), rows), wanted, rtol=1e-4, atol=1e-4
    )
    assert not torch.allclose(wanted, oracle.logits(oracle.load(model), rows), atol=0.01)


def test_a_head_that_peft_saved_beside_its_adapter_counts(tmp_path):
    model = make_model(tmp_path / "model", "mistral")
    adapter = trained_adapter(tmp_path / "adapter", model, target_modules=["lm_head"])
    tensors = load_file(adapter / "adapter_model.safetensors")
    tensors["base_model.model.lm_head.base_layer.weight"] += 1
    save_file(tensors, adapter / "adapter_model.safetensors")
    hone("export", adapter, format="merged", output=tmp_path / "out")
    wanted = oracle.load(model, adapter).merge_and_unload().lm_head.weight
    torch.testing.assert_close(oracle.load(tmp_path / "out").lm_head.weight, wanted)


def test_the_sum_is_in_fp32_and_rounded_once(tmp_path):
    model = make_model(tmp_path / "model", "mistral", dtype=torch.bfloat16)
    adapter = trained_adapter(tmp_path / "adapter", model)
    exact = oracle.load(model, adapter).merge_and_unload().state_dict()
    for asked, dtype in [(None, torch.bfloat16), ("fp16", torch.float16)]:
        hone("export", adapter, "--overwrite", format="merged", type=asked, output=tmp_path / "out")
        ours = load_file(tmp_path / "out" / "model.safetensors")
        assert ours.keys() == exact.keys() and {tensor.dtype for tensor in ours.values()} == {dtype}
        alike = torch.cat([(ours[name] == exact[name].to(dtype)).flatten() for name in exact])
        assert alike.float().mean() > 0.999


def test_a_job_is_exported_on_its_worker(tmp_path, service, job):
    name = service.submit(**job, lora_r=4)
    service.hone("wait", name)
    service.hone("export", job=name, format="merged", output=tmp_path / "there")
    service.hone("download", name, output_dir=tmp_path / "adapter")
    hone("export", tmp_path / "adapter", format="merged", output=tmp_path / "here")
    for file in (tmp_path / "here").iterdir():
        assert (tmp_path / "there" / file.name).read_bytes() == file.read_bytes()
    assert "GGUF needs the model's tokenizer" in service.refusal(
        "export", job=name, format="gguf", output=tmp_path / "a.gguf"
    )
    assert {path.name for path in tmp_path.iterdir()} == {"there", "here", "adapter"}


def test_what_cannot_be_exported_is_refused_and_nothing_is_lost(tmp_path, job):
    def export(model=job["model"], **keys):
        return refusal("export", model, **dict(format="gguf", output=tmp_path / "out") | keys)

    assert "must be merged, gguf," in export(format="onnx")
    assert "the type must be" in export(format="merged", type="q8_0")
    assert "lora_r does not apply to an export" in export(lora_r=2)
    assert "this model is gpt2" in export(make_model(tmp_path / "gpt2", "gpt2"))
    assert "must name a file" in export(output=tmp_path)
    assert "is not empty" in export(format="merged", output=tmp_path)
    assert "so it cannot go there" in export(format="merged", output=job["model"], overwrite=True)
    adapter = trained_adapter(tmp_path / "adapter", job["model"])
    assert "so it cannot go there" in export(
        adapter, format="merged", output=job["model"], overwrite=True
    )
    weights = job["model"] / "model.safetensors"
    assert "so it cannot go there" in export(adapter, output=weights, overwrite=True)
    assert not (tmp_path / "out").exists()
    (tmp_path / "out").write_text("mine")
    assert "pass --overwrite" in export()
    assert "needs the model's tokenizer" in export(overwrite=True)
    assert (tmp_path / "out").read_text() == "mine"
