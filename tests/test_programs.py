"""What an operator sees of the programs: variables, logs, health and `hone doctor`."""

import json
import os
import re
import subprocess

import pytest

from support.hub import Hub
from support.models import with_nan_weights, with_stray_tensor
from support.programs import BIN, eventually, hone, json_lines, server_command


def status_of(program, *words, **variables):
    return subprocess.run([BIN / program, *words], env=variables, capture_output=True).returncode


@pytest.mark.parametrize(
    "command",
    [
        ["hone-server"],
        ["hone-server", "init"],
        ["hone-worker"],
        ["hone", "logs"],
        ["hone", "tokens", "create"],
    ],
    ids=" ".join,
)
def test_every_flag_has_its_variable(command):
    text = subprocess.check_output([BIN / command[0], *command[1:], "--help"], text=True)
    names = set(re.findall(r"^  (?:-\w,)?--(\w+)", text, re.MULTILINE)) - {"help", "version"}
    assert names and {f"HONE_{name.upper()}" for name in names} == set(
        re.findall(r"Env:(\w+)", text)
    )


def test_variables_set_flags_and_flags_win(tmp_path, start_cluster, job):
    cluster = start_cluster(env={"HONE_LOG_FORMAT": "json", "HONE_LISTEN": "nonsense"})
    variables = dict(
        HONE_DEVICE="cpu,cpu",
        HONE_LABELS="a,b",
        HONE_LOG_FORMAT="json",
        HONE_MAX_DEVICE_MEMORY="1GiB",
    )
    worker = cluster.start("hone-worker", cluster.environment() | variables)
    (listed,) = eventually(lambda: cluster.ask("workers"))
    assert listed["labels"] == ["a", "b"]
    assert [device["memory_bytes"] for device in listed["devices"]] == [2**30] * 2

    name = cluster.submit(**job | dict(model=with_stray_tensor(cluster.folder / "model", 'a"b')))
    cluster.refusal("wait", name)
    diverged = cluster.submit(**job | dict(model=with_nan_weights(cluster.folder / "nan")))
    cluster.refusal("wait", diverged)
    assert (
        hone(
            "jobs", server=cluster.address, env={"HONE_SERVER": "nonsense", "HONE_JSON": "true"}
        ).stdout[0]
        == "["
    )
    assert hone("jobs", server=cluster.address, env={"HONE_JSON": "false"}).stdout.startswith("ID ")

    second = cluster.start("hone-worker", variables)
    assert second.wait() == 1
    entries = [
        entry
        for log in (cluster.server.log, worker.log, second.log)
        for entry in json_lines(log.read_text())
    ]
    assert all(entry.keys() == {"time", "level", "program", "message"} for entry in entries)
    assert {entry["program"] for entry in entries} == {"hone-server", "hone-worker", "hone-trainer"}
    assert any('a"b' in entry["message"] for entry in entries)
    assert (
        entries[-1]["level"] == "critical" and "another worker is using" in entries[-1]["message"]
    )


def test_health_checks_follow_the_programs(cluster):
    worker = cluster.start_worker()

    def health():
        server = server_command("health", data_dir=cluster.data_dir).returncode
        return server, status_of("hone-worker", "health", HONE_WORK_DIR=worker.work_dir)

    assert health() == (0, 0)
    cluster.server.terminate()
    assert cluster.server.wait() == 0
    assert health() == (1, 0)

    # A process that is there, but has hung.
    subprocess.run(["kill", "-STOP", str(worker.pid)], check=True)
    eventually(lambda: os.utime(worker.work_dir / "pulse", (0, 0)) or health() == (1, 1))


def test_the_doctor_says_what_to_fix(tmp_path, start_cluster, job):
    cluster, hub = start_cluster(secure=True), Hub(job["model"])
    env = cluster.environment() | {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path),
        "HF_TOKEN": "",
        "no_proxy": "*",
    }

    def findings(**variables):
        result = hone("doctor", "--json", env=env | variables, check=False)
        found = {finding["check"]: finding for finding in json.loads(result.stdout)}
        assert all(
            bool(finding["fix"]) == (finding["status"] != "ok") for finding in found.values()
        )
        assert result.returncode == any(
            finding["status"] == "problem" for finding in found.values()
        )
        return {
            check: "{status}: {text} -> {fix}".format(**finding) for check, finding in found.items()
        }

    first = findings(HONE_DEVICE="cpu,cpu")
    assert list(first) == ["driver", "devices", "disk", "cache", "hub", "server"]
    assert re.match(r"ok: .*cpu \(\d+ cores", first["devices"]) and first["hub"].startswith("ok")
    assert "knows you as admin (admin), and has no worker -> start hone-worker" in first["server"]

    # An old driver, which LibTorch cannot use.
    source = """int nvmlInit_v2() { return 0; }
        int nvmlSystemGetCudaDriverVersion(int* version) { *version = 12040; return 0; }"""
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", tmp_path / "libnvidia-ml.so.1"],
        input=source.encode(),
        check=True,
    )
    wrong = findings(LD_LIBRARY_PATH=str(tmp_path), HF_TOKEN="hf_wrong", HONE_TOKEN="hone_wrong")
    assert "CUDA up to 12.4 -> install driver 580" in wrong["driver"]
    assert (
        "does not accept the token" in wrong["hub"] and "does not know the token" in wrong["server"]
    )

    hub.shutdown()
    hub.server_close()
    cluster.kill_server()
    gone = findings(HF_ENDPOINT=hub.url.replace("//", "//name:secret@"))
    assert gone["hub"].startswith("problem: cannot fetch") and "secret" not in gone["hub"]
    assert gone["server"].startswith("problem: no server answers")
