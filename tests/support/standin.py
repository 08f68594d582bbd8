"""Workers on the stand-in device, and what it logs of their work."""

import shutil

from support.programs import ROOT, json_lines


class Log:
    """The waits that STANDIN_LOG records."""

    def __init__(self, path):
        self.path = path
        self.environment = {"STANDIN_LOG": str(path)}

    def take(self):
        """Those since the last call."""
        waits = json_lines(self.path.read_text())
        self.path.write_text("")
        return waits


def steady_steps(waits):
    """Of a job's waits, those after its first delayed read of a result, up to its last."""
    reads = [i for i, wait in enumerate(waits) if wait["cause"] == "event" and wait["still_queued"]]
    return waits[reads[0] + 1 : reads[-1] + 1]


def launched(waits):
    return {name for wait in waits for name in wait["launched"]}


def start_monitored_worker(cluster, faults=""):
    """Its card has a driver that reports on it, and too little memory to take any job."""
    folder = cluster.folder / "driver"
    folder.mkdir()
    shutil.copy(ROOT / "build" / "tests" / "libfake_nvml.so", folder / "libnvidia-ml.so.1")
    environment = {"LD_LIBRARY_PATH": str(folder), "STANDIN_FAULTS": faults}
    return cluster.start_worker(device="standin", max_device_memory=1, env=environment)
