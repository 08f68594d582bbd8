"""Hone's programs, as real processes."""

import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
BIN = ROOT / "build" / "bin"


def flags(**keys):
    def text(value):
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


def eventually(probe, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return value


class Cluster:
    """A server on a free port and its workers, each with a folder of its own."""

    def __init__(self, folder, lease_seconds=30):
        self.folder = folder
        self.lease_seconds = lease_seconds
        self.processes = []
        self.address = "127.0.0.1:0"
        self.start_server()

    def start(self, program, env=None, **keys):
        log = self.folder / f"{program}-{len(self.processes)}.log"
        with log.open("w") as stream:
            process = subprocess.Popen(
                [BIN / program, *flags(**keys)],
                stderr=stream,
                cwd=self.folder,
                env={**os.environ, **(env or {})},
            )
        process.log = log
        self.processes.append(process)
        return process

    def start_server(self):
        self.server = self.start(
            "hone-server",
            data_dir="server",
            listen=self.address,
            metrics_listen="127.0.0.1:0",
            lease_seconds=self.lease_seconds,
        )
        self.address = eventually(lambda: re.search(r"listening on (\S+),", self.log()))[1]
        self.metrics_url = re.search(r"metrics on (\S+)", self.log())[1]

    def log(self):
        return self.server.log.read_text()

    def start_worker(self, **keys):
        work_dir = f"worker-{len(self.processes)}"
        keys = {"device": "cpu", "threads": 1, "work_dir": work_dir, **keys}
        worker = self.start("hone-worker", server=self.address, **keys)
        worker.name = eventually(lambda: re.search(r"workers/\S+", worker.log.read_text()))[0]
        eventually(lambda: worker.name in self.log())
        return worker

    def hone(self, *words, **keys):
        return hone(*words, env={"HONE_SERVER": self.address}, **keys)

    def ask(self, *words, **keys):
        return json.loads(self.hone(*words, "--json", **keys).stdout)

    def submit(self, **keys):
        return self.hone("submit", **{"logging_steps": 1, **keys}).stdout.removesuffix("\n")

    def events(self, job, kind=None):
        events = json_lines(self.hone("logs", job, "--json").stdout)
        return [event[kind] for event in events if kind in event] if kind else events

    def wait_for_step(self, job, step):
        eventually(lambda: self.ask("status", job)["step"] >= step)

    def close(self):
        for process in self.processes:
            process.send_signal(signal.SIGKILL)
            process.wait()


def children(process):
    tasks = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(pid) for task in tasks for pid in task.read_text().split()]
