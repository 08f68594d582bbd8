"""Uploads to a stand-in for the Hub, which huggingface_hub itself can push to."""

import json
import os
import shutil

import huggingface_hub
import pytest

import hone as package
from support.parity import train_warm, warm_cluster
from support.programs import hone, refusal
from support.writable_hub import TOKEN, WritableHub

NAME = "tester/tuned"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    warm_cluster()
    with WritableHub() as hub:
        for name, value in hub.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        yield hub
        hub.shutdown()


@pytest.fixture(scope="module")
def results(tmp_path_factory, job, validation_file):
    folder = tmp_path_factory.mktemp("results")
    train_warm(
        folder / "whole",
        **job,
        test_file=validation_file,
        predict_with_generate=True,
        generation_max_length=2,
    )
    train_warm(folder / "adapter", **job, lora_r=2)
    shutil.copytree(folder / "adapter", folder / "whole" / "checkpoint-1")
    (folder / "whole" / "rows.jsonl").write_text("secret")
    return folder


@pytest.fixture(params=["command line", "python"])
def push(request):
    """Returns the URL, or else the error's text."""

    def by_command(folder, **keys):
        done = hone("push", folder, check=False, **keys)
        return done.stdout.strip() if done.returncode == 0 else done.stderr

    def by_python(folder, **keys):
        try:
            return package.push(folder, **keys)
        except package.Error as error:
            return str(error)

    return by_python if request.param == "python" else by_command


def test_a_push_is_private_holds_only_the_model_and_replaces_an_earlier_one(
    hub, results, push, job
):
    assert push(results / "whole", hub_model_id="tuned") == f"{hub.url}/{NAME}"
    names = {
        "README.md",
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "train_results.json",
        "predict_results.json",
    }
    assert hub.files(NAME) == {name: (results / "whole" / name).read_bytes() for name in names}
    assert hub.repositories[NAME]["private"] and len(hub.received) > 1
    push(results / "whole", hub_model_id=NAME)
    assert hub.commits == 1

    hub.files(NAME)["notes.txt"] = b"kept"
    push(results / "adapter", hub_model_id=NAME, hub_revision="lora/1")
    files = hub.files(NAME, "lora/1")
    assert {"adapter_model.safetensors", "notes.txt"} <= set(files) and not {
        "model.safetensors",
        "config.json",
    } & set(files)
    assert "model.safetensors" in hub.files(NAME)
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == "./model"
    assert not any(os.fsencode(job["model"].parent) in content for content in files.values())


def test_nothing_becomes_public_unasked_and_a_bad_token_is_named(hub, results, push, monkeypatch):
    push(results / "adapter", hub_model_id=NAME, hub_private_repo=False)
    assert not hub.repositories[NAME]["private"]
    assert "is public; set hub_private_repo" in push(results / "whole", hub_model_id=NAME)
    assert "rights to create" in push(results / "whole", hub_model_id="other/tuned")
    wrong = push(results / "whole", hub_model_id=NAME, hub_token="hf_wrong")
    assert "401" in wrong and "hf_wrong" not in wrong
    assert "is no folder with a model" in push(results, hub_model_id=NAME)
    assert hub.commits == 1


def test_a_broken_upload_goes_on_with_its_next_part(hub, results):
    hub.fails_after = 2
    message = refusal("push", results / "whole", hub_model_id=NAME)
    assert "goes on from where this stopped" in message and "secret" not in message
    assert hub.files(NAME) == {}
    hub.fails_after = None
    hone("push", results / "whole", hub_model_id=NAME)
    assert len(hub.received) == len(set(hub.received)) > 2
    assert (
        hub.files(NAME)["model.safetensors"]
        == (results / "whole" / "model.safetensors").read_bytes()
    )


def test_the_client_that_follows_a_job_pushes_it(hub, job, tmp_path, monkeypatch):
    cluster = warm_cluster()
    hone("run", **job, push_to_hub=True, output_dir=tmp_path / "here", backend="cpu")
    name = cluster.hone(
        "submit", "--follow", **job, push_to_hub=True, hub_model_id="there", save_steps=4
    ).stdout.strip()
    cluster.hone("push", f"job:{name}@4", hub_model_id="step")
    with package.Client(cluster.address) as client:
        client.submit(**job, push_to_hub=True, hub_model_id="python").wait()
        client.job(name).push("python-step", step=4)
    weights = {id[7:]: hub.files(id)["model.safetensors"] for id in hub.repositories}
    assert (
        weights["here"]
        == weights["there"]
        == weights["python"]
        != weights["step"]
        == weights["python-step"]
    )
    assert "optimizer" not in str(list(hub.files("tester/step")))

    assert (
        "nothing is pushed"
        in cluster.hone("submit", **job, push_to_hub=True, hub_model_id="later").stderr
    )
    assert TOKEN not in cluster.log() + json.dumps(cluster.ask("jobs"))
    monkeypatch.delenv("HF_TOKEN")
    assert "needs a token" in refusal("run", **job, push_to_hub=True, output_dir=tmp_path / "never")
    assert not (tmp_path / "never").exists()
