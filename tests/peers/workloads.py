"""Tiny workloads for bench/compare.py's test. This folder has all that bench/peers.py reads."""

import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Workload:
    lora_rank: int
    length: int
    examples_per_step: int = 2
    peer_micro_batch: int = 1


WORKLOADS = {"chat": Workload(4, 0), "lora": Workload(4, 16), "full": Workload(0, 16)}

if __name__ == "__main__":
    workload, folder = WORKLOADS[sys.argv[1]], Path(sys.argv[2])
    shutil.copytree(os.environ["PEERS_MODEL"], folder / "model")
    rows = ({"input_ids": list(range(3, 3 + (workload.length or 5 + row)))} for row in range(16))
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
