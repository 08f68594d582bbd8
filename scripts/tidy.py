"""Runs clang-tidy on every C++ file of the build, but for those that passed as they now are.

    tidy.py CACHE_FOLDER

It takes the files in the batches that the build compiles them in. A pass is remembered by the
content of the batch and of all that it includes, as Ninja knows them.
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
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
# From version 22 on it skips the libraries' headers, which more than halves its time.
TIDY, CLANG = "clang-tidy-22", "clang++-22"


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def includes_by_object() -> dict[str, list[Path]]:
    listing = subprocess.check_output(["ninja", "-C", BUILD, "-t", "deps"], text=True)
    entries = [entry.splitlines() for entry in listing.strip().split("\n\n")]
    return {head.split(":")[0]: [BUILD / line.strip() for line in rest] for head, *rest in entries}


@dataclass(frozen=True)
class Unit:
    """One compilation of the build."""

    source: Path
    target: str
    flags: str
    # The libraries' headers that the build precompiles for it, if any.
    preamble: Path | None


def read_unit(entry: dict[str, str]) -> Unit:
    command = re.fullmatch(r"\S+ (.*) -o (\S+) -c .+", entry["command"])
    assert command is not None
    preamble = re.search(r"-include (\S+cmake_pch\S+)", command[1])
    flags = re.sub(r"-include \S+cmake_pch\S+|-fpch-preprocess|-Winvalid-pch", "", command[1])
    return Unit(Path(entry["file"]), command[2], flags, Path(preamble[1]) if preamble else None)


def files_of(unit: Unit) -> list[Path]:
    """Our own files in a compilation, which leaves out generated code."""
    files = [unit.source]
    if unit.source.parent.name == "Unity":
        files = list(map(Path, re.findall(r'#include "(.+)"', unit.source.read_text())))
    return [file for file in files if BUILD not in file.parents]


def identity(unit: Unit, includes: dict[str, list[Path]]) -> str:
    inputs = [file for file in includes[unit.target] if "CMakeFiles" not in file.parts]
    inputs.append(ROOT / ".clang-tidy")
    parts = [TIDY, unit.flags.replace(str(ROOT), ""), *sorted(map(digest, inputs))]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def precompiled(preamble: Path) -> Path:
    return preamble.with_suffix(".pch")


def precompile(unit: Unit) -> None:
    """The build's own are GCC's. Without Clang's, parsing takes two thirds of the time."""
    assert unit.preamble is not None
    options = [*shlex.split(unit.flags), "-w", "-fpch-instantiate-templates"]
    subprocess.check_call([CLANG, *options, unit.preamble, "-o", precompiled(unit.preamble)])


def place_of(line: int, files: list[Path]) -> str:
    """Where a line of the joined files comes from."""
    for file in files[:-1]:
        length = file.read_text().count("\n") + 1
        if line <= length:
            return f"{file}:{line}"
        line -= length
    return f"{files[-1]}:{line}"


def check(unit: Unit, passed: Path) -> str:
    """Returns clang-tidy's complaints, if it has any."""
    files = files_of(unit)
    source = files[0]
    if len(files) > 1:
        # Joined and not included, because some checks look only at the main file.
        source = unit.source.with_suffix(".joined.cpp")
        source.write_text("\n".join(file.read_text() for file in files))
    command = [TIDY, "--quiet", "--experimental-custom-checks", str(source)]
    command += ["--", *shlex.split(unit.flags)]
    if unit.preamble:
        command += ["-include-pch", str(precompiled(unit.preamble))]
    result = subprocess.run(command, cwd=BUILD, capture_output=True, text=True)
    if result.returncode != 0:
        place = re.escape(str(source)) + r":(\d+)"
        return re.sub(place, lambda at: place_of(int(at[1]), files), result.stdout or result.stderr)
    passed.touch()
    return ""


def main(cache: Path) -> None:
    cache.mkdir(parents=True, exist_ok=True)
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    # Kernels are checked in their build for the CPU.
    units = [read_unit(entry) for entry in entries if "nvcc" not in entry["command"]]
    includes = includes_by_object()
    # The largest go first, so that the cores finish together.
    ours = sorted(filter(files_of, units), key=lambda unit: -len(files_of(unit)))
    marks = {unit: cache / identity(unit, includes) for unit in ours}
    due = {unit: mark for unit, mark in marks.items() if not mark.exists()}
    wanted = {unit.preamble for unit in due}
    preambles = [unit for unit in units if unit.source.with_suffix("") in wanted]
    failures = 0
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(precompile, preambles))
        for complaints in filter(None, pool.map(check, due, due.values())):
            print(complaints, flush=True)
            failures += 1
    sys.exit(f"clang-tidy found faults in {failures} of {len(marks)} batches" if failures else None)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
