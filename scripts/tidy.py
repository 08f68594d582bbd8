"""Runs clang-tidy on every C++ file of the build, but for those that passed as they now are.

    tidy.py CACHE_FOLDER

A pass is remembered by the content of the file and of all that it includes, as Ninja knows them.
"""

import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
# From version 22 on it skips the libraries' headers, which more than halves its time.
TIDY = "clang-tidy-22"


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def includes_by_object() -> dict[str, list[Path]]:
    listing = subprocess.check_output(["ninja", "-C", BUILD, "-t", "deps"], text=True)
    entries = [entry.splitlines() for entry in listing.strip().split("\n\n")]
    return {head.split(":")[0]: [BUILD / line.strip() for line in rest] for head, *rest in entries}


def check(entry: dict[str, str], includes: dict[str, list[Path]], cache: Path) -> str:
    """Returns clang-tidy's complaints, if it has any."""
    source = Path(entry["file"])
    command = re.fullmatch(r"\S+ (.*) -o (\S+) -c .+", entry["command"])
    assert command is not None
    # The precompiled header is GCC's.
    flags = re.sub(r"-include \S+cmake_pch\S+|-fpch-preprocess|-Winvalid-pch", "", command[1])
    inputs = [file for file in includes[command[2]] if "cmake_pch" not in file.name]
    inputs += [config for folder in source.parents if (config := folder / ".clang-tidy").exists()]
    identity = [TIDY, flags.replace(str(ROOT), ""), *sorted(map(digest, inputs))]
    passed = cache / hashlib.sha256("\n".join(identity).encode()).hexdigest()
    if passed.exists():
        return ""

    result = subprocess.run(
        [TIDY, "--quiet", source, "--", *shlex.split(flags)],
        cwd=BUILD,
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        return result.stdout or result.stderr
    passed.touch()
    return ""


def main(cache: Path) -> None:
    cache.mkdir(parents=True, exist_ok=True)
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    # Generated code is left out. Kernels are checked in their build for the CPU.
    ours = [
        e for e in entries if BUILD not in Path(e["file"]).parents and "nvcc" not in e["command"]
    ]
    check_one = functools.partial(check, includes=includes_by_object(), cache=cache)
    failures = 0
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for complaints in filter(None, pool.map(check_one, ours)):
            print(complaints, flush=True)
            failures += 1
    sys.exit(f"clang-tidy found faults in {failures} of {len(ours)} files" if failures else None)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
