"""Checks that includes run one way between the folders, and that only the trainer sees LibTorch."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent

# These may include anything, and so may the folders in them.
UNRESTRICTED = ("bench/", "examples/", "tests/")
# A folder may include itself, what its row names, and whatever those may include. "torch" and
# "grpc" stand for those libraries.
RULES: dict[str, set[str]] = {
    "common/base": set(),
    "common/formats": {"common/base"},
    "common/spec": {"common/formats"},
    "common/tasks": {"common/spec"},
    "common/net": {"common/base"},
    "common/hub": {"common/net", "common/spec"},
    "common/report": {"common/spec"},
    "common/rpc": {"common/net", "grpc"},
    "arch/kernels": set(),
    "arch/layers": {"arch/kernels", "common/spec"},
    "arch": {"arch/layers"},
    "arch/families": {"arch"},
    "arch/plan": {"arch"},
    "data/bridge": {"common/base"},
    "data/rows": {"arch/layers", "common/tasks"},
    "data/files": {"data/bridge", "data/rows"},
    "data/tokenizers": {"arch", "data/files"},
    "data/chat": {"data/tokenizers"},
    "data/images": {"data/rows"},
    "data/examples": {"arch/plan", "data/chat", "data/images"},
    "data/generation": {"data/examples"},
    "data/rewards": {"data/generation"},
    "data/prepare": {"arch/families", "data/rewards"},
    "data/staging": {"common/hub", "data/prepare"},
    "server/base": {"common/tasks"},
    "server/sql": {"common/base"},
    "server/bus": {"server/sql"},
    "server/store": {"server/base", "server/sql"},
    "server/blobs": {"common/net", "server/store"},
    "server/service": {"server/blobs", "server/bus"},
    "server/monitoring": {"server/service"},
    "server/admin": {"common/rpc", "server/service"},
    "server/grpc": {"common/rpc", "server/monitoring"},
    "server/http": {"common/report", "server/monitoring"},
    "server/http/openai": {"server/http"},
    "server/http/page": {"server/http"},
    "server": {"server/admin", "server/grpc", "server/http/openai", "server/http/page"},
    "client": {"common/rpc", "data/staging"},
    "client/report": {"client", "common/report"},
    "client/recipes": {"client"},
    "client/cli": {"client/recipes", "client/report"},
    "worker/agent": {"common/rpc", "data/staging"},
    "worker/kernels": set(),
    "worker/ops": {"arch/kernels", "worker/kernels", "torch"},
    "worker/self_test": {"arch/plan", "common/tasks", "worker/ops"},
    "worker/model/weights": {"arch", "worker/ops"},
    "worker/model/layers": {"arch/plan", "worker/model/weights"},
    "worker/model/vision": {"worker/model/layers"},
    "worker/model": {"worker/model/vision"},
    "worker/adapters": {"data/prepare", "worker/model"},
    "worker/optim": {"worker/model/weights"},
    "worker/optim/rules": {"worker/optim"},
    "worker/parallel": {"common/tasks", "worker/model"},
    "worker/export": {"data/prepare", "worker/adapters"},
    "worker/engine": {"data/prepare", "worker/adapters", "worker/parallel"},
    "worker/generate": {"worker/engine"},
    "worker/objectives": {"worker/generate"},
    "worker/train/rollouts": {"worker/objectives"},
    "worker/train/report": {"worker/optim", "worker/train/rollouts"},
    "worker/train/checkpoint": {"worker/train/report"},
    "worker/train": {
        "worker/export",
        "worker/objectives",
        "worker/self_test",
        "worker/train/checkpoint",
    },
}


def allowed_in(folder: str) -> set[str]:
    """Ends only because the rules have no cycle."""
    return {folder}.union(*map(allowed_in, RULES.get(folder, ())))


def owner(path: str) -> str | None:
    """The folder or library that an included path belongs to, if it is one that has rules."""
    if path.startswith(("ATen/", "c10/", "torch/")):
        return "torch"
    if path.startswith("grpc") or path.endswith(".grpc.pb.h"):
        return "grpc"
    folder = str(Path(path).parent)
    return folder if folder in RULES else None


def violations(name: str, text: str) -> list[str]:
    if name.startswith(UNRESTRICTED):
        return []
    home = owner(name)
    if home not in RULES:
        return [f"{name}: its folder has no rule; add one to RULES in scripts/check_includes.py"]
    included = re.findall(r'^#include [<"](.+)[>"]', text, re.MULTILINE)
    allowed = allowed_in(home) | {None}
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
