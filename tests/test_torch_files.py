"""Weights in torch's own formats are read, and no code in them runs."""

import json
import os
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import load_file

from support import oracle
from support.hub import REPOSITORY, Hub
from support.pairs import make_pair_model
from support.programs import hone, refusal


@pytest.fixture(scope="module")
def marian(tmp_path_factory):
    return make_pair_model(tmp_path_factory.mktemp("marian"), "marian")


def pickled(marian, folder, state, **options):
    shutil.copytree(marian, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(state, folder / "pytorch_model.bin", **options)
    return folder


def assert_reads_as(marian, model, out, **keys):
    hone("export", model, format="merged", output=out, **keys)
    wanted = load_file(marian / "model.safetensors")
    ours = load_file(out / "model.safetensors")
    assert ours.keys() == wanted.keys() and all(ours[name].equal(wanted[name]) for name in wanted)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("zipped", [True, False])
def test_both_formats_with_shared_and_strided_tensors(tmp_path, marian, zipped, protocol):
    state = oracle.load(marian).state_dict()
    assert {"lm_head.weight", "model.encoder.embed_positions.weight"} < state.keys()
    name = "model.encoder.layers.0.fc1"
    state[f"{name}.weight"] = state[f"{name}.weight"].T.contiguous().T
    state[f"{name}.bias"] = torch.nn.Parameter(
        torch.cat([torch.ones(3), state[f"{name}.bias"]])[3:]
    )
    model = pickled(
        marian,
        tmp_path / "model",
        state,
        _use_new_zipfile_serialization=zipped,
        pickle_protocol=protocol,
    )
    assert_reads_as(marian, model, tmp_path / "out")


def test_shards_come_from_the_hub_and_go_to_a_server(tmp_path, marian, service):
    state = list(oracle.load(marian).state_dict().items())
    shards = {"first.bin": dict(state[:20]), "second.bin": dict(state[20:])}
    model = pickled(marian, tmp_path / "model", {})
    (model / "pytorch_model.bin").unlink()
    for name, tensors in shards.items():
        torch.save(tensors, model / name)
    places = {tensor: name for name, tensors in shards.items() for tensor in tensors}
    (model / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    hub = Hub(model)
    settings = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache")}
    assert_reads_as(marian, REPOSITORY, tmp_path / "out", env=settings)
    hub.shutdown()
    (tmp_path / "rows.jsonl").write_text('{"input_ids": [5, 2], "labels": [6, 2]}')
    service.hone(
        "wait", service.submit(model=model, train_file=tmp_path / "rows.jsonl", max_steps=1)
    )


@pytest.mark.parametrize("zipped", [True, False])
def test_no_code_runs_and_damage_is_named(tmp_path, marian, zipped):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    def export(name, state, keep=1.0):
        model = pickled(marian, tmp_path / name, state, _use_new_zipfile_serialization=zipped)
        os.truncate(
            model / "pytorch_model.bin", int(keep * (model / "pytorch_model.bin").stat().st_size)
        )
        return refusal("export", model, format="merged", output=tmp_path / "out")

    state = oracle.load(marian).state_dict()
    assert "pytorch_model.bin: its pickle would call posix.mkdir" in export(
        "code", state | {"x": Maker()}
    )
    assert not (tmp_path / "made").exists()
    assert "state_dict is not a plain tensor" in export("nested", {"state_dict": state})
    assert "cut short" in export("half", state, keep=0.5)
    assert "not a dictionary of tensors" in export("whole model", torch.nn.Linear(1, 1))


def test_a_compressed_archive_is_refused(tmp_path, marian):
    model = pickled(marian, tmp_path / "model", {})
    with zipfile.ZipFile(model / "pytorch_model.bin", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", 100 * "x")
    assert "is compressed" in refusal("export", model, format="merged", output=tmp_path / "out")
