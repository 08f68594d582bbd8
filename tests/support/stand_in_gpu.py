"""A real hone-worker that believes it has a GPU. It reports on it, and cannot train."""

import shutil

from support.programs import BIN, ROOT

# The one card that tests/faults/fake_nvml.cpp knows.
UUID = "GPU-stand-in"


def delimited(content):
    return bytes([len(content)]) + content


def field(number, content):
    """A short string or message, in protobuf's encoding."""
    return bytes([number << 3 | 2]) + delimited(content)


def install(folder):
    """Makes the worker, with a trainer and a driver beside it, and returns its path."""
    folder.mkdir()
    shutil.copy(ROOT / "build" / "tests" / "libfake_nvml.so", folder / "libnvidia-ml.so.1")
    # A hone.internal.Devices with one Device, of which these are `id` and `uuid`.
    devices = field(1, field(1, b"cuda:0") + field(4, UUID.encode()))
    (folder / "devices").write_bytes(delimited(devices))
    trainer = folder / "hone-trainer"
    trainer.write_text('#!/bin/sh\n[ "$1" = devices ] && cat "${0%/*}/devices" >&3\n')
    trainer.chmod(0o755)
    return shutil.copy(BIN / "hone-worker", folder)


def start_worker(cluster):
    folder = cluster.folder / "stand-in"
    environment = {"LD_LIBRARY_PATH": str(folder)}
    worker = install(folder)
    return cluster.start(worker, environment, server=cluster.address, work_dir=folder / "work")
