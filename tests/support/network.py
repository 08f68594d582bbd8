"""A second host on this machine: a network namespace at the far end of a virtual cable."""

import os
import subprocess

# Of the range that is reserved for tests of networks.
NEAR, FAR = "198.18.0.1", "198.18.0.2"


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def may_make_hosts():
    return subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode == 0


class FarHost:
    """It has the address FAR, and reaches only this host, as NEAR."""

    def __init__(self):
        self.name = f"hone{os.getpid()}"
        self.launcher = ["ip", "netns", "exec", self.name]
        ip(f"netns add {self.name}")
        ip(f"link add {self.name} up type veth peer name cable netns {self.name}")
        ip(f"address add {NEAR}/30 dev {self.name}")
        ip(f"-netns {self.name} address add {FAR}/30 dev cable")
        ip(f"-netns {self.name} link set lo up")
        self.plug()

    def plug(self):
        ip(f"-netns {self.name} link set cable up")

    def unplug(self):
        """No connection is closed: packets just stop arriving."""
        ip(f"-netns {self.name} link set cable down")

    def close(self):
        ip(f"link delete {self.name}")
        ip(f"netns delete {self.name}")
