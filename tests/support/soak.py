"""Kills servers, workers and trainers at random, and checks that no job's result shows it."""

import argparse
import collections
import contextlib
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from support.engines import Engines
from support.models import counting_rows, make_model
from support.programs import BIN, Cluster, children, json_lines, outcome_of, write_rows

VARIANTS = [
    dict(dtype="fp16", save_steps=37, save_total_limit=2),
    dict(dtype="bf16", lora_r=2, lora_dropout=0.1, save_strategy="no", save_minutes=0.003),
    dict(
        save_strategy="epoch",
        load_best_model_at_end=True,
        early_stopping_patience=12,
        save_total_limit=1,
    ),
]


def make_jobs(folder, steps):
    # Held-out rows that count down get worse in the end, so that a job stops early.
    held_out = counting_rows(6, seed=2)
    held_out += [{name: row["input_ids"][::-1] for name in row} for row in counting_rows(2, seed=3)]
    shared = dict(
        model=make_model(folder / "model", "gpt2", attn_pdrop=0.1, resid_pdrop=0.1, embd_pdrop=0.1),
        train_file=write_rows(folder / "train.jsonl", counting_rows(50)),
        validation_file=write_rows(folder / "validation.jsonl", held_out),
        per_device_train_batch_size=4,
        learning_rate=1e-2,
        max_steps=steps,
        logging_steps=3,
    )
    return [shared | variant for variant in VARIANTS]


class Soak:
    """With engines, it also restarts the database, cuts off the bucket, and destroys a disk."""

    def __init__(self, cluster, seed):
        self.cluster = cluster
        self.random = random.Random(seed)
        self.workers = [self.start_worker(f"work-{index}") for index in range(2)]
        self.kills = collections.Counter()

    def start_worker(self, folder):
        return self.cluster.start_worker(work_dir=folder, server=self.cluster.addresses)

    def kill_server(self):
        server = self.random.choice([self.cluster, self.cluster.fellow])
        server.kill_server()
        if server is not self.cluster:
            shutil.rmtree(server.data_dir)
        time.sleep(self.random.uniform(0, 0.3))
        server.start_server()
        return True

    def restart(self, engine):
        """It is often away for longer than a lease."""
        engine.stop()
        time.sleep(self.random.uniform(0, 3))
        engine.start()
        return True

    def end_worker(self, number):
        worker = self.workers.pop(self.random.randrange(2))
        worker.send_signal(number)
        worker.wait()
        self.workers.append(self.start_worker(worker.work_dir.name))
        return True

    def kill_trainer(self):
        trainers = [pid for worker in self.workers for pid in children(worker)]
        with contextlib.suppress(ProcessLookupError, IndexError):
            os.kill(self.random.choice(trainers), signal.SIGKILL)
            return True

    def strike(self):
        """One blow of each kind, in a random order. SIGTERM is not counted as a kill."""
        blows = {
            "server": self.kill_server,
            "worker": lambda: self.end_worker(signal.SIGKILL),
            "trainer": self.kill_trainer,
            None: lambda: self.end_worker(signal.SIGTERM),
        }
        if engines := self.cluster.engines:
            blows["database"] = lambda: self.restart(engines.postgres)
            blows["bucket"] = lambda: self.restart(engines.s3)
        for victim in self.random.sample(list(blows), len(blows)):
            time.sleep(self.random.uniform(0.1, 2.5))
            if blows[victim]() and victim:
                self.kills[victim] += 1
            yield


def watch(cluster, name):
    command = [
        BIN / "hone",
        "logs",
        name,
        "--follow",
        "--all",
        "--json",
        "--server",
        cluster.addresses,
    ]
    with (cluster.folder / f"watched-{name}").open("w") as stream:
        watcher = subprocess.Popen(command, stdout=stream)
    # It must have found the server before that is killed.
    while not (cluster.folder / f"watched-{name}").stat().st_size:
        time.sleep(0.01)
    return watcher


def soak(folder, kills, seed, steps, engines=None):
    """Returns the kills by victim, the interruptions by cause, and the number of jobs."""
    jobs = make_jobs(folder, steps)
    settings = dict(engines=engines, lease_seconds=2, max_attempts=100_000)
    with contextlib.closing(Cluster(folder, **settings)) as cluster:
        storm = Soak(cluster, seed)
        twins = [outcome_of(cluster, name) for name in [cluster.submit(**keys) for keys in jobs]]

        watchers = {}
        while storm.kills.total() < kills:
            for _ in storm.strike():
                while sum(watcher.poll() is None for watcher in watchers.values()) < len(jobs):
                    name = cluster.submit(**jobs[len(watchers) % len(jobs)])
                    watchers[name] = watch(cluster, name)

        causes = collections.Counter()
        for index, (name, watcher) in enumerate(watchers.items()):
            assert outcome_of(cluster, name) == twins[index % len(jobs)], f"job {name} differs"
            assert watcher.wait() == 0
            watched = json_lines((folder / f"watched-{name}").read_text())
            assert watched == cluster.events(name, None, "--all")
            causes.update(change["cause"] for change in cluster.events(name, "state_change"))
        del causes["CAUSE_UNSPECIFIED"]
        return storm.kills, causes, len(watchers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shared", action="store_true", help="two servers, PostgreSQL and S3")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as stack:
        folder = Path(temporary)
        shared = (
            stack.enter_context(contextlib.closing(Engines(folder))) if options.shared else None
        )
        killed, causes, count = soak(folder, options.kills, options.seed, 600, shared)
    print(f"kills: {dict(killed)}\ninterruptions: {dict(causes)}")
    print(f"all {count} jobs ended with their twins' bytes and logs")
