"""Hone's programs, as real processes."""

import contextlib
import copy
import json
import os
import re
import shutil
import signal
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
BIN = Path(os.environ.get("PROGRAMS_UNDER_TEST", ROOT / "build" / "bin"))
ENDLESS = {"max_steps": 1_000_000, "save_strategy": "no"}


def tool(name):
    """A program that scripts/test has fetched. Without it a test skips, or under CI fails."""
    parts = ("debian/usr/bin", "conda/bin", "ollama/bin", "engines/bin")
    folders = [ROOT / "build" / "tools" / part for part in parts]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    if not found:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"{name} is missing: scripts/test fetches it, with micromamba")
    return found


def flags(**keys):
    def text(value):
        if isinstance(value, list):
            return ",".join(map(str, value))
        return json.dumps(value) if isinstance(value, dict) else str(value)

    return [f"--{key}={text(value)}" for key, value in keys.items() if value is not None]


def hone(*words, check=True, env=None, **keys):
    command = [BIN / "hone", *map(str, words), *flags(**keys)]
    environment = {**os.environ, **(env or {})}
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert not check or result.returncode == 0, result.stderr
    return result


def refusal(*words, **keys):
    """The message of a command that must fail, and fail cleanly."""
    result = hone(*words, check=False, **keys)
    assert result.returncode == 1, result.stderr
    assert len(re.findall(r"^hone\S*: ", result.stderr, re.MULTILINE)) == 1, result.stderr
    assert not re.search(r"frame #|terminate called|what\(\)|panicked", result.stderr)
    return result.stderr[result.stderr.index("hone: ") :]


def train(output_dir, **keys):
    """Trains on the CPU, and returns trainer_state.json."""
    hone("run", output_dir=output_dir, **{"backend": "cpu", "logging_steps": 1, **keys})
    return read_state(output_dir)


def generate(*words, **keys):
    return json_lines(hone("generate", "--json", *words, **keys).stdout)


def read_state(folder):
    return json.loads((folder / "trainer_state.json").read_text())


def column(state, name):
    return [entry[name] for entry in state["log_history"] if name in entry]


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


def eventually(probe, seconds=90):
    deadline = time.monotonic() + seconds
    pause = 0.005
    while not (value := probe()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(pause := min(1.5 * pause, 0.1))
    return value


def server_command(*words, env=None, **keys):
    command = [BIN / "hone-server", *words, *flags(**keys)]
    environment = {**os.environ, **(env or {})}
    return subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)


def audit(data_dir, **keys):
    result = server_command("audit", data_dir=data_dir, **keys)
    assert result.returncode == 0, result.stdout + result.stderr


class Cluster:
    """A server on a free port and its workers, each with a folder of its own.

    If it is `secure`, `secrets` holds what `hone-server init` makes, and commands run as the admin.
    With `engines`, it has a `fellow` too: a second server, which is the one that workers call.
    """

    # Those of `pytest --shared`.
    usual_engines = None

    def __init__(
        self,
        folder,
        secure=False,
        env=None,
        host="127.0.0.1",
        engines=None,
        place=None,
        **server_flags,
    ):
        self.folder = folder
        self.host = host
        self.data_dir = folder / "server"
        self.engines = engines or self.usual_engines
        self.place = place or (self.engines.new_place() if self.engines else {})
        self.env = self.engines.env if self.engines else {}
        key = {"secret_key_file": folder / "secret.key"} if self.engines else {}
        self.server_flags = {"lease_seconds": 30, **self.place, **key, **server_flags}
        self.processes = []
        self.address = f"{host}:0"
        self.metrics_address = self.http_address = "127.0.0.1:0"
        self.secrets = folder / "secrets" if secure else None
        if secure and not self.secrets.exists():
            assert server_command("init", output_dir=self.secrets, host=host).returncode == 0
        self.start_server(env)
        self.fellow = self.add_server() if len(self.place) == 2 else self

    def add_server(self, **server_flags):
        """Returns the same cluster as it is seen through one more server."""
        other = copy.copy(self)
        other.data_dir = self.folder / f"server-{len(self.processes)}"
        other.server_flags = self.server_flags | server_flags
        other.address = f"{self.host}:0"
        other.metrics_address = other.http_address = "127.0.0.1:0"
        other.fellow = self
        other.start_server()
        return other

    @property
    def addresses(self):
        return ",".join({self.address: 1, self.fellow.address: 2})

    def credentials(self, name):
        return self.secrets and self.secrets / name

    def start(self, program, env=None, launcher=(), **keys):
        log = self.folder / f"{program}-{len(self.processes)}.log"
        with log.open("w") as stream:
            process = subprocess.Popen(
                [*launcher, BIN / program, *flags(**keys)],
                stderr=stream,
                cwd=self.folder,
                env={**os.environ, **(env or {})},
            )
        process.log = log
        self.processes.append(process)
        return process

    def start_server(self, env=None):
        """Returns whether it got as far as listening."""
        self.server = self.start(
            "hone-server",
            self.env | (env or {}),
            data_dir=self.data_dir,
            listen=self.address,
            metrics_listen=self.metrics_address,
            credentials=self.credentials("server"),
            **{"http_listen": self.http_address} | self.server_flags,
        )
        eventually(lambda: "listening on" in self.log() or self.server.poll() is not None)
        if listening := re.search(r"listening on (\S+),", self.log()):
            self.address = listening[1]
            self.metrics_address = re.search(r"metrics on http://(\S+)/", self.log())[1]
        if page := re.search(r"the web page is at (https?://(\S+))/ ", self.log()):
            self.url, self.http_address = page.groups()
        assert listening or env, self.log()
        return bool(listening)

    def kill_server(self):
        self.server.kill()
        self.server.wait()

    def log(self):
        return self.server.log.read_text()

    def start_worker(self, **keys):
        defaults = dict(
            device="cpu",
            threads=1,
            work_dir=f"worker-{len(self.processes)}",
            server=self.fellow.address,
            credentials=self.credentials("worker"),
        )
        worker = self.start("hone-worker", **defaults | keys)
        worker.work_dir = self.folder / (defaults | keys)["work_dir"]
        worker.name = eventually(lambda: re.search(r"workers/\S+", worker.log.read_text()))[0]
        eventually(lambda: worker.name in self.log())
        return worker

    def environment(self, user="admin"):
        return {"HONE_SERVER": self.address, "HONE_CREDENTIALS": str(self.credentials(user) or "")}

    def add_user(self, name, role="user"):
        self.hone("tokens", "create", name, role=role, output_dir=self.credentials(name))
        return name

    def hone(self, *words, user="admin", **keys):
        return hone(*words, env=self.environment(user), **keys)

    def refusal(self, *words, user="admin", **keys):
        return refusal(*words, env=self.environment(user), **keys)

    def ask(self, *words, **keys):
        return json.loads(self.hone(*words, "--json", **keys).stdout)

    def submit(self, **keys):
        return self.hone("submit", **{"logging_steps": 1, **keys}).stdout.removesuffix("\n")

    def events(self, job, kind=None, *words):
        events = json_lines(self.hone("logs", job, "--json", *words).stdout)
        return [event[kind] for event in events if kind in event] if kind else events

    def wait_for(self, job, **wanted):
        """Returns the job's status once it has those values."""

        def matching():
            status = self.ask("status", job)
            return wanted.items() <= status.items() and status

        return eventually(matching)

    def wait_for_step(self, job, step):
        eventually(lambda: self.ask("status", job)["step"] >= step)

    def metrics_text(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return direct.open(f"http://{self.metrics_address}/metrics").read().decode()

    def scrape(self):
        lines = (line.rsplit(" ", 1) for line in self.metrics_text().splitlines())
        return {name: float(value) for name, value in lines if name.startswith("hone_")}

    def close(self):
        """Kills what is left, and audits the data folder."""
        for process in self.processes:
            process.send_signal(signal.SIGKILL)
            process.wait()
        for process in self.processes:
            log = process.log.read_text()
            assert not re.search(r"Sanitizer|runtime error:", log), log
            assert not re.search(r"4-the-(database|bucket)|X-Amz-Signature", log), log
        audit(self.data_dir, env=self.env, **self.place)


def without_timings(value):
    if isinstance(value, list):
        return [without_timings(item) for item in value]
    if not isinstance(value, dict):
        return value
    timings = ("_runtime", "_per_second", "seconds", "peak_memory_bytes", "peak_flops_share")
    return {key: without_timings(item) for key, item in value.items() if not key.endswith(timings)}


def outcome_of(cluster, job):
    """Waits for the job, and returns all that an interruption must leave as it is."""
    result = cluster.ask("wait", job)["result"]
    folder = cluster.folder / f"result-{job}"
    cluster.hone("download", job, output_dir=folder)
    kinds = ("metrics", "evaluation", "message")
    details = [event[kind] for event in cluster.events(job) for kind in kinds if kind in event]
    of_steps = [detail for detail in details if detail["step"] or "text" not in detail]
    return {
        "weights": [file for file in result if file["path"].endswith(".safetensors")],
        "state": without_timings(read_state(folder)),
        "log": without_timings(of_steps),
        "checkpoints": [checkpoint["step"] for checkpoint in cluster.ask("checkpoints", job)],
    }


def interruptions(cluster, name):
    changes = cluster.events(name, "state_change")
    return [change["cause"] for change in changes if change["cause"] != "CAUSE_UNSPECIFIED"]


def wait_for_checkpoint(cluster, name, attempt):
    cluster.wait_for(name, attempt=attempt)
    before = cluster.ask("checkpoints", name)
    eventually(lambda: cluster.ask("checkpoints", name) != before)


def children_of(pid):
    found = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            found += map(int, (task / "children").read_text().split())
    return found


def children(process):
    return children_of(process.pid)


def descendants(pid):
    return [each for child in children_of(pid) for each in (child, *descendants(child))]


def assert_plan_meets_peak(cluster, **keys):
    plan = json.loads(hone("check", "--json", **keys).stdout)["memory"]["cpu"]
    name = cluster.submit(**keys)
    cluster.hone("wait", name)
    peak = cluster.events(name, "metrics")[-1]["peak_memory_bytes"]
    assert plan["peak_bytes"] == pytest.approx(peak, rel=0.1), (plan, peak)
