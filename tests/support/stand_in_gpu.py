"""A real hone-worker that believes it has a GPU. It reports on it, and cannot train."""

import shutil
import subprocess

from support.programs import BIN

UUID = "GPU-stand-in"

# 3 of 8 GiB are in use, it is busy 75% of the time, and it draws 123.5 W.
NVML = """
#include <string.h>
typedef unsigned long long bytes;
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByUUID(const char* uuid, void** card) { return strcmp(uuid, UUID) != 0; }
int nvmlDeviceGetMemoryInfo(void* card, bytes total_free_used[3]) {
  memcpy(total_free_used, (bytes[]){8ULL << 30, 5ULL << 30, 3ULL << 30}, 3 * sizeof(bytes));
  return 0;
}
int nvmlDeviceGetUtilizationRates(void* card, unsigned gpu_memory[2]) {
  memcpy(gpu_memory, (unsigned[]){75, 20}, 2 * sizeof(unsigned));
  return 0;
}
int nvmlDeviceGetPowerUsage(void* card, unsigned* milliwatts) {
  *milliwatts = 123500;
  return 0;
}
"""


def delimited(content):
    return bytes([len(content)]) + content


def field(number, content):
    """A short string or message, in protobuf's encoding."""
    return bytes([number << 3 | 2]) + delimited(content)


def install(folder):
    """Makes the worker, with a trainer and a driver beside it, and returns its path."""
    folder.mkdir()
    library = folder / "libnvidia-ml.so.1"
    compiler = ["cc", "-shared", "-fPIC", f'-DUUID="{UUID}"', "-o", library, "-xc", "-"]
    subprocess.run(compiler, input=NVML, text=True, check=True)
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
