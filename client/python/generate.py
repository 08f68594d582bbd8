"""Writes the package's generated files: v1/*_pb2.py and .pyi from proto/hone/v1, and tables.json
from the built `hone`.

They are committed so that installing needs no compiler. Debian's protoc 3.21 makes them, as its
output loads in every protobuf from 4.21 on; a later one demands a runtime as new as itself.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
PROTO = ROOT / "proto"
NAMES = ["access_service", "blob_service", "job", "job_service", "job_spec"]


def generate(destination: Path) -> None:
    plugin = Path(sys.executable).with_name("protoc-gen-mypy")
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [f"--python_out={scratch}", f"--mypy_out=quiet:{scratch}"]
        sources = [f"hone/v1/{name}.proto" for name in NAMES]
        subprocess.run(
            ["protoc", f"-I{PROTO}", f"--plugin={plugin}", *outputs, *sources], check=True
        )
        (destination / "v1").mkdir(parents=True, exist_ok=True)
        for file in Path(scratch, "hone", "v1").iterdir():
            # Protobuf's pure-Python runtime has lost this method, and no runtime needs the call.
            text = re.sub(r".*\.RegisterExtension\(.*\n", "", file.read_text())
            (destination / "v1" / file.name).write_text(text)
    tables = subprocess.check_output([ROOT / "build" / "bin" / "hone", "tables"])
    (destination / "tables.json").write_bytes(tables)


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if sys.argv[1:] else HERE / "src" / "hone")
