"""A real server and worker for a benchmark, and the logs of their jobs."""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

HONE = Path(__file__).resolve().parent.parent / "build" / "bin" / "hone"

Keys = dict[str, Any]


def flags(keys: Keys) -> list[str]:
    return [f"--{key}={value}" for key, value in keys.items() if value is not None]


def add_programs_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--programs", type=Path, default=HONE.parent, help="another build's bin/")


def parser_for(description: str | None) -> argparse.ArgumentParser:
    """With the options that `start_service` reads."""
    parser = argparse.ArgumentParser(description=description)
    add_programs_option(parser)
    parser.add_argument("--library_path", help="LD_LIBRARY_PATH for Hone's programs alone")
    return parser


@dataclass(frozen=True)
class Step:
    """A `Metrics` event, and when it reached the server, in seconds after the job did."""

    time: float
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Service:
    programs: Path
    environment: dict[str, str]
    worker_pid: int = 0

    def command(self, *words: str) -> list[str]:
        return [str(self.programs / "hone"), *words]

    def hone(self, *words: str) -> str:
        done = subprocess.run(
            self.command(*words), env=self.environment, capture_output=True, text=True
        )
        if done.returncode:
            print(done.stderr[-1000:], file=sys.stderr)
        done.check_returncode()
        return done.stdout

    @contextlib.contextmanager
    def running(self, command: list[str]) -> Iterator["subprocess.Popen[str]"]:
        with subprocess.Popen(
            command, env=self.environment, stdout=subprocess.PIPE, text=True
        ) as process:
            try:
                yield process
            finally:
                process.terminate()

    def resident_peaks(self) -> dict[int, int]:
        """The most memory that each living trainer's whole process has held, by its id."""
        peaks = {}
        for children in Path(f"/proc/{self.worker_pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                for pid in map(int, children.read_text().split()):
                    status = Path(f"/proc/{pid}/status").read_text()
                    if found := re.search(r"VmHWM:\s*(\d+)", status):
                        peaks[pid] = 1024 * int(found[1])
        return peaks

    def train(
        self, keys: Keys, until: int | None = None, file: Path | None = None
    ) -> dict[int, Step]:
        """Follows a job to its end, or cancels it once it has logged the step `until`."""
        job = self.hone("submit", *([str(file)] if file else []), *flags(keys)).strip()
        submitted = datetime.fromisoformat(
            json.loads(self.hone("status", job, "--json"))["create_time"]
        )
        steps = {}
        with self.running(self.command("logs", job, "--follow", "--json")) as watcher:
            for event in map(json.loads, watcher.stdout or ()):
                if metrics := event.get("metrics"):
                    arrived = datetime.fromisoformat(event["create_time"]) - submitted
                    steps[metrics["step"]] = Step(arrived.total_seconds(), metrics)
                elif keys.get("profile") and "message" in event:
                    print(event["message"]["text"])
                if until in steps:
                    self.hone("cancel", job)
                    return steps
        self.hone("wait", job)
        return steps


@contextlib.contextmanager
def start_service(options: argparse.Namespace, environment: dict[str, str]) -> Iterator[Service]:
    programs = options.programs
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/socket"
        common = {"HONE_SERVER": address, "HONE_LOG_LEVEL": "warning"}
        if options.library_path:
            common["LD_LIBRARY_PATH"] = options.library_path
        service = Service(programs, {**os.environ, **environment, **common})
        server = {"data_dir": f"{folder}/server", "listen": address, "metrics_listen": "none"}
        server["http_listen"] = "none"
        with (
            service.running([str(programs / "hone-server"), *flags(server)]),
            service.running(
                [str(programs / "hone-worker"), f"--work_dir={folder}/worker", "--share_hub_login"]
            ) as worker,
        ):
            while not json.loads(service.hone("workers", "--json")):
                if worker.poll() is not None:
                    raise subprocess.CalledProcessError(worker.returncode, worker.args)
                time.sleep(0.2)
            yield replace(service, worker_pid=worker.pid)
