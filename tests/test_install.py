"""Installed and packaged programs, and the C++ library."""

import os
import shutil
import subprocess

import pytest

from support import oracle
from support.programs import ROOT, flags

BUILD = ROOT / "build"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(prefix, *components):
    for component in components:
        run("cmake", "--install", BUILD, "--prefix", prefix, "--component", component)
    return prefix


@pytest.fixture
def scratch(tmp_path):
    """LibTorch is too large to be left among pytest's old folders."""
    yield tmp_path / "scratch"
    shutil.rmtree(tmp_path / "scratch", ignore_errors=True)


def test_installed_programs_train_with_nothing_of_the_checkout(tmp_path, scratch, job):
    prefix = install(scratch / "first", "client", "server", "worker", "libtorch").rename(
        scratch / "moved"
    )
    # The loader then names every library that it loads, also those asked for by name.
    bare = {"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": str(tmp_path / "loaded"), "HOME": str(scratch)}
    run(prefix / "bin" / "hone", "run", *flags(**job, output_dir="out"), cwd=tmp_path, env=bare)
    oracle.load(tmp_path / "out")

    lines = [line for log in tmp_path.glob("loaded.*") for line in log.read_text().splitlines()]
    loaded = {os.path.realpath(line.split()[-1]) for line in lines if "calling init:" in line}
    assert f"{prefix}/lib/hone/torch/lib/libtorch_cpu.so" in loaded
    assert all(path.startswith((str(prefix), "/usr/lib")) for path in loaded), loaded
    dynamic = run("readelf", "--dynamic", prefix / "bin" / "hone-trainer")
    search_path = dynamic.split("runpath: [")[1].split("]")[0].split(":")
    assert all(folder.startswith("$ORIGIN/../lib/hone/") for folder in search_path), search_path


def test_the_clients_package_needs_no_libtorch(tmp_path, cluster, job):
    run(
        "cpack",
        "--config",
        BUILD / "CPackConfig.cmake",
        "-D",
        "CPACK_COMPONENTS_ALL=client",
        "-B",
        tmp_path,
    )
    (package,) = tmp_path.glob("hone-client_*.deb")
    depends = run("dpkg-deb", "--field", package, "Depends")
    assert "libgrpc++" in depends and "torch" not in depends
    run("dpkg-deb", "--extract", package, tmp_path / "root")
    (client,) = (tmp_path / "root").rglob("bin/*")

    env = cluster.environment() | {"HF_HUB_OFFLINE": "1"}
    cluster.start_worker()
    run(client, "wait", run(client, "submit", *flags(**job), env=env).strip(), env=env)
    assert "the trainer is not installed" in run(client, "doctor", env=env)


def test_the_example_builds_against_the_installed_library(tmp_path, start_cluster, job):
    prefix = install(tmp_path / "prefix", "dev")
    example = shutil.copytree(ROOT / "examples" / "cpp_client", tmp_path / "example")
    run(
        "cmake",
        "-S",
        example,
        "-B",
        example / "build",
        "-G",
        "Ninja",
        f"-DCMAKE_PREFIX_PATH={prefix}",
    )
    assert str(ROOT) not in (example / "build" / "build.ninja").read_text()
    run("cmake", "--build", example / "build")

    cluster = start_cluster(secure=True)
    cluster.start_worker()
    arguments = (job["model"], job["train_file"], tmp_path / "out")
    assert "step 9: loss" in run(
        example / "build" / "fine_tune", *arguments, env=cluster.environment()
    )
    oracle.load(job["model"], tmp_path / "out")
