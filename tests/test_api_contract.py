"""The API as other languages see it: its style, its stability, and the page that describes it."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import api_reference
import pytest

from support.api import METHODS, Api, code_of
from support.hub import REPOSITORY, Hub
from support.models import SMOLLM
from support.programs import ROOT, tool

IMAGE = ROOT / "proto" / "api.binpb"
PAGE = ROOT / "docs" / "api.md"
ADVICE = "see 'Changing the API' in docs/api.md"


def buf(*words, cwd=ROOT):
    return subprocess.run([tool("buf"), *words], cwd=cwd, capture_output=True, text=True)


def broken_rules(*words, cwd=ROOT):
    result = buf(*words, "--error-format=json", cwd=cwd)
    assert result.returncode == (100 if result.stdout else 0), result.stderr
    return {each["type"]: each["message"] for each in map(json.loads, result.stdout.splitlines())}


def edited_copy(folder, name, old, new):
    shutil.copy(ROOT / "buf.yaml", folder)
    file = shutil.copytree(ROOT / "proto", folder / "proto") / "hone" / "v1" / name
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    return folder


def test_the_protos_pass_lint(tmp_path):
    assert broken_rules("lint") == {}
    sloppy = edited_copy(tmp_path, "job.proto", "state_reason =", "stateReason =")
    assert "FIELD_LOWER_SNAKE_CASE" in broken_rules("lint", cwd=sloppy)


def test_nothing_breaks_the_stored_image():
    assert broken_rules("breaking", "--against", IMAGE) == {}


def test_the_stored_image_protects_all_of_the_api(tmp_path):
    built = tmp_path / "api.binpb"
    assert buf("build", "--exclude-source-info", "-o", built).returncode == 0
    assert built.read_bytes() == IMAGE.read_bytes(), ADVICE


@pytest.mark.parametrize(
    ("name", "old", "new", "rule"),
    [
        ("job.proto", "string owner = 17;", "", "FIELD_NO_DELETE"),
        ("job.proto", "int32 crashes =", "string crashes =", "FIELD_SAME_TYPE"),
        ("job_service.proto", "rpc PauseJob(", "rpc HoldJob(", "RPC_NO_DELETE"),
        ("job_spec.proto", "default = 42", "default = 43", "FIELD_SAME_DEFAULT"),
        ("job.proto", "string owner = 17;", "string owner = 17; string note = 9999;", None),
    ],
)
def test_a_breaking_change_is_caught_and_an_addition_is_not(tmp_path, name, old, new, rule):
    changed = edited_copy(tmp_path, name, old, new)
    assert list(broken_rules("breaking", "--against", IMAGE, cwd=changed)) == [rule] * bool(rule)


def test_the_reference_is_current():
    assert PAGE.read_text() == api_reference.current_page(), ADVICE


def test_the_reference_lists_each_rpc_with_the_roles_that_the_server_admits(start_cluster):
    cluster = start_cluster(secure=True)
    roles = ["admin", cluster.add_user("user"), cluster.add_user("viewer", "viewer"), "worker"]
    callers = {role: Api(cluster, role) for role in roles}

    def admits(role, rpc):
        # A worker that names no lease is denied any blob.
        lease = {"lease_id": "ended"} if rpc.endswith("Blob") and role == "worker" else {}

        def call():
            reply = callers[role](rpc, **lease)
            return list(reply) if METHODS[rpc].server_streaming else reply

        return code_of(call) != "PERMISSION_DENIED"

    reference = PAGE.read_text().partition(api_reference.MARK)[2]
    listed = dict(re.findall(r"^\| `(\w+)`.*?\|.*?\| (.*?) \|", reference, re.MULTILINE))
    assert listed == {rpc: ", ".join(r for r in roles if admits(r, rpc)) for rpc in METHODS}


def test_the_grpcurl_commands_train_a_model_on_a_secure_server(
    start_cluster, job, tmp_path, monkeypatch
):
    folder_of_grpcurl = Path(tool("grpcurl")).parent
    assert shutil.which("jq"), "jq is missing"
    hub = Hub(job["model"])
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    cluster = start_cluster(secure=True)
    cluster.add_user("ada")
    cluster.start_worker()
    # More than one chunk.
    rows = tmp_path / "examples" / "orders" / "train.jsonl"
    rows.parent.mkdir(parents=True)
    rows.write_text(job["train_file"].read_text() * 400)
    assert rows.stat().st_size > 2**20

    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL))
    path = f"{folder_of_grpcurl}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script.replace(SMOLLM, REPOSITORY)],
        cwd=tmp_path,
        env={**os.environ, **cluster.environment("ada"), "PATH": path},
        capture_output=True,
        text=True,
        timeout=300,
    )
    hub.shutdown()
    assert result.returncode == 0, result.stdout + result.stderr

    lines = result.stdout.splitlines()
    assert '"user": "ada"' in result.stdout and '"complete": true' in result.stdout
    assert [json.loads(line)["step"] for line in lines if '"loss"' in line] == ["10", "20", "30"]
    logged = len(Api(cluster).log("jobs/1"))
    assert [int(line) for line in lines if line.isdigit()] == list(range(4, logged + 1))
    cluster.hone("download", "1", output_dir=tmp_path / "result")
    name = "adapter_model.safetensors"
    assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "result" / name).read_bytes()
