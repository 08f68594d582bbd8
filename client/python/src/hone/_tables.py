"""What this client must know as the command line does. generate.py has that write tables.json."""

import json
from importlib.resources import files
from typing import Any

TABLES: dict[str, Any] = json.loads(files("hone").joinpath("tables.json").read_bytes())
