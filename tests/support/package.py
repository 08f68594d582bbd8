"""The Python client as users install it."""

import subprocess
import sys

from support.programs import ROOT

PACKAGE = ROOT / "client" / "python"


def run(*words, **settings):
    result = subprocess.run(words, capture_output=True, text=True, timeout=600, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(folder, *requirements):
    """Returns the Python of a fresh environment."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    python = folder / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *requirements)
    return python
