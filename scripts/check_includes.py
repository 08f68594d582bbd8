"""Checks that includes run one way between the folders, and that only the trainer sees LibTorch."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
BASE = {"common", "shapes"}
MODEL = BASE | {"worker/ops", "worker/models", "torch"}

# These may include anything, and so may the folders in them.
UNRESTRICTED = ("bench/", "examples/", "tests/")
# What each folder may include, beside itself. "torch" and "grpc" stand for those libraries. A rule
# also holds for the folders inside, unless they have their own.
ALLOWED: dict[str, set[str]] = {
    "common": set(),
    "common/hub": {"common"},
    "common/rpc": {"common", "grpc"},
    "shapes": {"common"},
    "data": BASE,
    "data/staging": BASE | {"common/hub", "data"},
    "server": {"common", "common/rpc", "grpc"},
    "client": BASE | {"common/hub", "common/rpc", "data", "data/staging", "grpc"},
    "worker/agent": BASE | {"common/hub", "common/rpc", "data", "data/staging", "grpc"},
    "worker/kernels": set(),
    "worker/ops": {"shapes", "worker/kernels", "torch"},
    "worker/self_test": BASE | {"worker/kernels", "worker/ops", "torch"},
    "worker/models": MODEL,
    "worker/adapters": MODEL,
    "worker/optim": MODEL,
    "worker/parallel": MODEL,
    "worker/export": MODEL | {"data", "worker/adapters"},
    "worker/train": MODEL
    | {"data", "worker/adapters", "worker/export", "worker/optim", "worker/parallel"}
    | {"worker/self_test"},
}


def owner(path: str) -> str | None:
    """The folder or library that a path belongs to, if it is one that has rules."""
    if path.startswith(("ATen/", "c10/", "torch/")):
        return "torch"
    if path.startswith("grpc") or path.endswith(".grpc.pb.h"):
        return "grpc"
    return max((name for name in ALLOWED if path.startswith(name + "/")), key=len, default=None)


def violations(name: str, text: str) -> list[str]:
    if name.startswith(UNRESTRICTED):
        return []
    home = owner(name)
    if home not in ALLOWED:
        return [f"{name}: its folder has no rule; add one to ALLOWED in scripts/check_includes.py"]
    included = re.findall(r'^#include [<"](.+)[>"]', text, re.MULTILINE)
    allowed = ALLOWED[home] | {home, None}
    return [
        f"{name}: {home} may not include {path}" for path in included if owner(path) not in allowed
    ]


def main() -> None:
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--"]
    names = subprocess.check_output(
        [*listing, "*.cpp", "*.h", "*.cu", "*.cuh"], cwd=ROOT, text=True
    )
    sources = {name: ROOT / name for name in names.splitlines() if (ROOT / name).exists()}
    found = [line for name, file in sources.items() for line in violations(name, file.read_text())]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
