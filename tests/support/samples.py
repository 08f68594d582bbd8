"""Stored samples of each format, which every later Hone must open.

After a change of either format, add its sample: `python -m support.samples NAME`, in `tests`.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from support.api import describe
from support.models import counting_rows, make_model
from support.programs import ROOT, Cluster, write_rows

SAMPLES = ROOT / "tests" / "samples"
KEYS = dict(max_steps=8, save_steps=4, per_device_train_batch_size=2, learning_rate=1e-2, lora_r=2)


def unpack(name, folder):
    """Gives `model`, `train.jsonl`, `checkpoint-4`, `result`, and `server` with two jobs of those:
    the first has succeeded, and the second was cancelled before it was prepared."""
    shutil.unpack_archive(SAMPLES / f"{name}.tar.gz", folder)
    return dict(KEYS, model=folder / "model", train_file=folder / "train.jsonl")


def reseal(checkpoint):
    """Makes the manifest agree with the files, after a test has edited one."""
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    files = [
        describe(file["path"], (checkpoint / file["path"]).read_bytes())
        for file in manifest["files"]
    ]
    (checkpoint / "manifest.json").write_text(json.dumps(manifest | {"files": files}))


def make(name, folder):
    model = make_model(folder / "model", hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    keys = dict(KEYS, model=model, train_file=write_rows(folder / "train.jsonl", counting_rows(6)))
    cluster = Cluster(folder)
    first, second = cluster.submit(**keys), cluster.submit(**keys)
    cluster.hone("cancel", second)
    cluster.start_worker()
    cluster.hone("wait", first)
    cluster.hone("download", first, output_dir=folder / "result")
    cluster.hone("download", first, output_dir=folder, step=4)
    cluster.server.terminate()
    cluster.server.wait()
    cluster.close()
    (folder / "server" / "secret.key").unlink()
    with tarfile.open(SAMPLES / f"{name}.tar.gz", "w:gz") as archive:
        for part in ("model", "train.jsonl", "checkpoint-4", "result", "server"):
            archive.add(folder / part, part)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        make(sys.argv[1], Path(temporary))
