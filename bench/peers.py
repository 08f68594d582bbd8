"""The yardstick's folder: workloads.py writes a workload's model and rows, baseline.py times the
Python stack on it, and ceilings.py times only its products and attention."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Figures = dict[str, Any]


@dataclass(frozen=True)
class Peers:
    folder: Path
    seconds: float

    def python(self, *words: object, seconds: float | None = None) -> str:
        command = [sys.executable, *map(str, words)]
        return subprocess.check_output(command, cwd=self.folder, text=True, timeout=seconds)

    def attempt(self, what: str, *words: object) -> str:
        """The output, which is empty if the program fails or takes too long."""
        try:
            return self.python(*words, seconds=self.seconds)
        except subprocess.SubprocessError as error:
            print(f"No figure for {what}: {error}")
            return ""

    def describe(self, name: str) -> Figures:
        code = f"import json, workloads; print(json.dumps(vars(workloads.WORKLOADS[{name!r}])))"
        described: Figures = json.loads(self.python("-c", code))
        return described

    def export(self, name: str, folder: Path) -> None:
        self.python("workloads.py", name, folder)

    def time(self, name: str, variant: str) -> Figures | None:
        output = self.attempt(variant, "baseline.py", name, variant)
        return json.loads(output.splitlines()[-1]) if output else None

    def limits(self, name: str) -> dict[str, float]:
        """The most tokens/s that the card's libraries allow, by dtype."""
        code = f"from ceilings import *; report({name!r}, WORKLOADS[{name!r}])"
        found = re.findall(r"(bf16|fp8) .* limit ([\d,]+)", self.attempt("the limit", "-c", code))
        return {dtype: float(limit.replace(",", "")) for dtype, limit in found}
