"""Checks that includes run one way between the folders, and that only the trainer sees LibTorch."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
BASE = {"common", "shapes"}
MODEL = BASE | {"worker/ops", "worker/models", "torch"}

# What each folder may include, beside itself. "torch" and "grpc" stand for those libraries.
ALLOWED: dict[str, set[str]] = {
    "common": set(),
    "common/hub": {"common"},
    "common/rpc": {"common", "grpc"},
    "shapes": {"common"},
    "data": BASE,
    "server": {"common", "common/rpc", "grpc"},
    "client": BASE | {"common/hub", "common/rpc", "data", "grpc"},
    "worker/agent": BASE | {"common/hub", "common/rpc", "data", "grpc"},
    "worker/kernels": set(),
    "worker/ops": {"worker/kernels", "torch"},
    "worker/models": MODEL,
    "worker/adapters": MODEL,
    "worker/optim": MODEL,
    "worker/parallel": MODEL,
    "worker/export": MODEL | {"data", "worker/adapters"},
    "worker/train": MODEL
    | {"data", "worker/adapters", "worker/export", "worker/optim", "worker/parallel"},
}


def owner(path: str) -> str | None:
    """The folder or library that a path belongs to, if it is one that has rules."""
    if path.startswith(("ATen/", "c10/", "torch/")):
        return "torch"
    if path.startswith("grpc") or path.endswith(".grpc.pb.h"):
        return "grpc"
    return max((name for name in ALLOWED if path.startswith(name + "/")), key=len, default=None)


def violations(file: Path) -> list[str]:
    name = file.relative_to(ROOT).as_posix()
    home = owner(name)
    assert home is not None
    included = re.findall(r'^#include [<"](.+)[>"]', file.read_text(), re.MULTILINE)
    allowed = ALLOWED[home] | {home, None}
    return [
        f"{name}: {home} may not include {path}" for path in included if owner(path) not in allowed
    ]


def main() -> None:
    files = {file for folder in ALLOWED for file in (ROOT / folder).rglob("*")}
    sources = sorted(file for file in files if file.suffix in {".cpp", ".h", ".cu", ".cuh"})
    found = [line for file in sources for line in violations(file)]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
