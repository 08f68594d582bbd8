"""Made-up figures for the variant `stock`. Any other variant fails."""

import json
import sys

if sys.argv[2] != "stock":
    sys.exit("no such variant")
print(json.dumps({"tokens_per_s": 100, "range": [90, 110], "peak_gib": 1.5, "first_loss": 4.25}))
